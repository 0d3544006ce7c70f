"""NumPy's operators, methods and functions in terms of our ops, for Arrays and tracers alike."""
