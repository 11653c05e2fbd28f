"""The implementations for users: shared algorithms, fused kernels and a package per framework."""
