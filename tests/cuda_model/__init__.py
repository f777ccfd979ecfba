"""Models what the CUDA kernels would cost on an H100, without one. docs/cuda.md has the method."""
