"""The client's core: one lease, its batches, and the two ways of waiting for the server."""
