"""Typed settings. Nothing here imports torch or Flower, so mistakes are reported at once."""
