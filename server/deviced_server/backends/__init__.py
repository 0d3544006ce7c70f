"""One folder per kind of device: driver calls, and no policy. Only child processes import it."""
