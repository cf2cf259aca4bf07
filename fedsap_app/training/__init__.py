"""What happens at a client: its resident data, the local loop and local evaluation."""
