"""Exact transport, for `eps=0`."""
