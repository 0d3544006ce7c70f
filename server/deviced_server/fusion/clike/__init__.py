"""The accelerators' emitter: writes loop nests, and a few whole ops, in CUDA C++ or OpenCL C."""
