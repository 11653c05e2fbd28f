"""Kernels for large problems: passes over one matrix, in chunks of rows that threads can share."""
