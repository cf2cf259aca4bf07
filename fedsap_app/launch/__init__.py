"""Starting runs from a program or the command line, on any engine."""
