"""What a site ends with: a model folder, and predicting, exporting, reviewing and explaining."""
