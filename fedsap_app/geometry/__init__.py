"""The mathematics, on plain tensors."""
