"""What a run keeps on disk: its folder, the checkpoint, snapshots and results."""
