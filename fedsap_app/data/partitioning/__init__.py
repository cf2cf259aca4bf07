"""Splitting images, and dividing them among clients."""
