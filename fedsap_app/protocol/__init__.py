"""What the server, the clients and the launcher say to each other."""
