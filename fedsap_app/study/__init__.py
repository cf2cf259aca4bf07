"""Comparisons: planning their runs, running them side by side, and choosing settings."""
