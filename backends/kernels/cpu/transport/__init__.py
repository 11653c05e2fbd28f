"""The transport kernels, and the launchers that select among them."""
