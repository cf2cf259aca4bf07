"""Every use of names that Flower and Ray do not make public.

Flower's version is pinned for their sake, and `tests/federation` fails if one of them moves.
"""
