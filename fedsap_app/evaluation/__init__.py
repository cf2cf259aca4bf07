"""Scoring classifiers and encoders."""
