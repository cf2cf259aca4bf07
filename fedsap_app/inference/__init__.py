"""A finished client model: its folder, and predicting, evaluating and exporting from it."""
