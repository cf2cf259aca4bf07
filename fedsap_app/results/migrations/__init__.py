"""Files that an earlier version stored become today's when they are opened.

Nothing on disk is rewritten for that. Each release has an example in `tests/stored`.
"""
