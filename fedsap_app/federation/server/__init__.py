"""The server: the base Strategy, and the driver that calls it round by round."""
