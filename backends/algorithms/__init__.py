"""Every operation, written once against the array operations of `ops.Ops`."""
