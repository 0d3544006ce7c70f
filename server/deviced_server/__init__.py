"""The deviced server: one machine's devices, executors and primitives, over async gRPC."""
