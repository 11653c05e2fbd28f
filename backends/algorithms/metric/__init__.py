"""Distances, pairwise costs and losses in array operations."""
