"""The fused engine: Numba kernels on the CPU, and Triton kernels on a GPU."""
