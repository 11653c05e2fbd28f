"""Compares what an implementation returned with the specification."""
