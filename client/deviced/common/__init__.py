"""What the client and the server both need, written once."""
