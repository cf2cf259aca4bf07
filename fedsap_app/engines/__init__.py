"""Where a run executes: in this process, under Ray, or through a SuperLink."""
