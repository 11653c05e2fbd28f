"""The logic and the stored results of the measuring commands. `sinkspec.cli` prints them."""
