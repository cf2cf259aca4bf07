"""Sources, splits and partitions. Only `augment` imports torch."""
