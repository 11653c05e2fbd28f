"""Kernels for batches of problems with a short side: one problem in each SIMD lane.

No operation combines lanes, so no problem can affect another.
"""
