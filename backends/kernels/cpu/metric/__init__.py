"""The kernels of the distances and the losses, each with its launcher."""
