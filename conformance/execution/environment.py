"""Device names, and process settings that let several frameworks run concurrently."""

import gc
from collections.abc import Sequence

DEVICES = ("cpu", "cuda")
# Otherwise the first framework to start allocates all of a GPU's memory.
GPU_SHARING_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
_POT_BACKEND_NAMES = {"torch": "PYTORCH", "jax": "JAX", "tensorflow": "TENSORFLOW"}


def build_pot_environment(frameworks: Sequence[str]) -> dict[str, str]:
    """The variables that stop POT from importing any framework other than `frameworks`."""
    return {
        f"POT_BACKEND_DISABLE_{pot_name}": "1"
        for framework, pot_name in _POT_BACKEND_NAMES.items()
        if framework not in frameworks
    }


def raise_gc_threshold() -> None:
    """Importing and tracing create millions of long-lived objects, which Python would rescan."""
    gc.set_threshold(20_000)
