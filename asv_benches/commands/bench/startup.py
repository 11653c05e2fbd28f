"""The time that a new process needs to import sinkspec and to compute its first plan."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement import timing
from sinkspec.asv_benches.measurement.statistics import Estimate, estimate_median
from sinkspec.asv_benches.measurement.task import Output
from sinkspec.asv_benches.measurement.verification import Verifier, describe_error_ratio

_WARM_RUN_COUNT = 5
_PROGRAM = """
import sys, time
import numpy
start = time.perf_counter()
import sinkspec
print(time.perf_counter() - start)
numpy.save("plan.npy", sinkspec.sinkhorn(numpy.load("cost.npy"), eps=float(sys.argv[1])).plan)
"""


def measure_startup(report_progress: Callable[[str], None]) -> dict[str, Estimate]:
    """Returns three times in seconds.

    "import" is `import sinkspec` after NumPy. "cold" and "warm" are the lifetime of a process that
    solves `prompts` once, with an empty compilation cache and then with that cache filled.
    """
    verifier = Verifier(workloads.build_prompts(), "prompts")
    import_seconds, process_seconds = [], []
    with tempfile.TemporaryDirectory(prefix="sinkspec-") as directory:
        np.save(Path(directory, "cost.npy"), verifier.task.arrays[0])
        command = [sys.executable, "-c", _PROGRAM, str(verifier.task.options["eps"])]
        environment = os.environ | {"NUMBA_CACHE_DIR": directory}
        for run_index in range(1 + _WARM_RUN_COUNT):
            report_progress("warm" if run_index else "cold")
            timing.wait_until_idle()
            start = time.perf_counter()
            completed = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
            process_seconds.append(time.perf_counter() - start)
            if completed.returncode:
                reason = completed.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise MeasurementError(f"the first call of a new process failed: {reason}")
            error = verifier.compute_error_ratio(Output(np.load(Path(directory, "plan.npy"))))
            if error > 1:
                reason = describe_error_ratio(error)
                raise MeasurementError(f"the first plan of a new process is wrong: {reason}")
            import_seconds.append(float(completed.stdout))
    cold_seconds, *warm_seconds = process_seconds
    return {
        "import": estimate_median(import_seconds),
        "cold": Estimate.from_exact(cold_seconds),
        "warm": estimate_median(warm_seconds),
    }
