"""The mathematics on plain tensors: the bank, the curriculum, the losses, and moments."""
