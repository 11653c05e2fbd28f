"""A user's own function as an `Implementation`, called as `sinkspec check --impl` calls it.

Only the function is timed. Its arguments are converted beforehand, and its outputs afterwards.
"""

import time
from functools import partial
from typing import Any

from sinkspec.asv_benches.measurement import timing
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.ports.binding import BoundPort, PortSpec
from sinkspec.asv_benches.measurement.ports.gradients import BackwardPass
from sinkspec.asv_benches.measurement.task import DeviceInputs, Output


class PortCall:
    """A `BoundCall`, once `run_first_call` has returned."""

    def __init__(self, spec: PortSpec, mode: str, inputs: DeviceInputs) -> None:
        if inputs.task.backward and "reverse" not in inputs.driver.derivatives:
            raise NotImplementedError(f"{inputs.driver.name} has no autodiff")
        self.bound = BoundPort(spec, mode, inputs)
        self._timed_call = self.bound.run_forward

    def __call__(self) -> Any:
        return self._timed_call()

    def run_first_call(self) -> tuple[Output, float]:
        """Returns the output to verify, and the time of the first call."""
        bound = self.bound
        bound.reset_instances()
        start = time.perf_counter()
        returned = bound.run_forward()
        seconds = time.perf_counter() - start
        outputs = bound.convert_outputs(returned, bound.task)
        bound.protect_arguments()
        if not bound.task.backward:
            return bound.build_forward_output(outputs), seconds
        backward = BackwardPass(bound, outputs)
        self._timed_call = backward.bind_timed_call(returned)
        bound.reset_instances()
        seconds = timing.time_call(self._timed_call)
        return backward.compute_output(), seconds


def create_port_implementation(spec: PortSpec, backend: str, mode: str) -> Implementation:
    return Implementation("port", spec.source, "port", backend, mode, partial(PortCall, spec, mode))
