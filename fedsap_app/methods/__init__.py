"""One file per method: its Strategy and its client side."""
