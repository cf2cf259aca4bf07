"""Living with a model at its site: wrong labels, explanations and changed images."""
