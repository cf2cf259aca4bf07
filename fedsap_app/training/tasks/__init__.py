"""What is asked of a classifier: one label or several, of an image or of a group."""
