"""The ClientApp, and what a client keeps between messages."""
