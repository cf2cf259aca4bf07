"""A client's training: its data as tensors, the one local loop, and a method's hooks into it."""
