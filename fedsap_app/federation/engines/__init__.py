"""Starting a run, and where it executes: inline, under Ray or through a SuperLink."""
