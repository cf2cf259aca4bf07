"""From a source to one table of images, and their pixels. Only `torch_datasets` imports torch."""
