"""A run between a server and its clients: the messages, both sides, and where they execute."""
