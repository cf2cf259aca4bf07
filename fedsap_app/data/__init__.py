"""Sources, partitions and pixels. Only `augment` and `torch_datasets` import torch."""
