"""Records what a NumPy function does to stand-ins for its arguments, as a graph."""
