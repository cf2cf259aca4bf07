"""One file per method: its Strategy and its client side. Their options are in `options.py`."""
