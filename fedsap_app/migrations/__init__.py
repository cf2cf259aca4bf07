"""Files that an earlier version stored become today's when they are opened."""
