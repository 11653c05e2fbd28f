"""Runs backends and ports, in worker processes. Nothing here decides an outcome."""
