"""One file for each method, with its Strategy and its learner.

A built-in method also has its options in `options.py`, and its name in `config/registry.py`. That
reads its traits without importing it, so its class lists them all, also those that it inherits.
"""
