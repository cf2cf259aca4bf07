"""Predictions, the measures and warnings that follow from them, and the run folder."""
