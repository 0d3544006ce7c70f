"""What the CUDA and OpenCL back ends share: all but their drivers' calls."""
