"""Sources, partitions and pixels. Only `augment` imports torch."""
