"""The gRPC surface. Each servicer method unpacks a request, delegates, and packs a response."""
