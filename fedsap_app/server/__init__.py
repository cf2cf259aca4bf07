"""The Strategy, and the driver that takes it through a run."""
