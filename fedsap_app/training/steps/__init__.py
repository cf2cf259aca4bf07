"""How training steps are run: one by one, stacked, or as CUDA graphs."""
