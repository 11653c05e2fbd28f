"""Sinkhorn transport in array operations: the native solver and its derivatives."""
