"""The one way in which a call is measured: see `pipeline`."""
