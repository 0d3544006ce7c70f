"""The server's state and policy. It all runs on one event loop, and knows no gRPC."""
