"""The views of a package's C++ and CUDA."""
