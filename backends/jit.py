"""Whether Numba compiles. This module does not import Numba, which is slow to load."""

import os
import sys

JIT_DISABLED_MESSAGE = (
    "engine='fused' requires Numba's JIT compiler, which NUMBA_DISABLE_JIT disables; "
    "unset that variable, or pass engine='auto' or engine='native'"
)


def _read_jit_setting() -> bool:
    if numba := sys.modules.get("numba"):
        return not numba.config.DISABLE_JIT
    try:
        return not int(os.environ.get("NUMBA_DISABLE_JIT", "0"))
    except ValueError:  # Numba ignores a value that is not an integer
        return True


IS_JIT_ENABLED = _read_jit_setting()
