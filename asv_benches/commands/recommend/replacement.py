"""The sinkspec code that replaces a port. It is timed and verified exactly as it is printed."""

from dataclasses import replace
from functools import partial

from sinkspec.asv_benches.commands.workload_selection import WorkloadSelection
from sinkspec.asv_benches.measurement.implementation import Implementation, get_default_mode
from sinkspec.asv_benches.measurement.ports.binding import PortSpec
from sinkspec.asv_benches.measurement.ports.call import PortCall
from sinkspec.asv_benches.measurement.ports.verification import PortVerifier
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.conformance.conventions.replacement import build_replacement
from sinkspec.conformance.storage.convention import Convention


def build_replacement_spec(selection: WorkloadSelection, backend: str, engine: str) -> PortSpec:
    """A function with the port's own arguments and outputs, so that it pays for conversions."""
    declared = selection.convention
    convention = declared or selection.intent.override_convention(Convention(op=selection.op or ""))
    replacement = build_replacement(convention, backend, None if engine == "auto" else engine)
    own = replacement.convention
    if own.domain.batch == "none" and not own.has_point_sets:  # sinkspec needs no loop
        own = replace(own, domain=replace(own.domain, batch="any"))
    return PortSpec("sinkspec", declared and own, convention.grad, replacement.source)


def create_replacement_implementation(
    selection: WorkloadSelection, backend: str, engine: str
) -> Implementation:
    mode = get_default_mode(backend, engine)
    build_call = partial(PortCall, build_replacement_spec(selection, backend, engine), mode)
    return Implementation("sinkspec", "sinkspec", engine, backend, mode, build_call)


def create_replacement_verifier(selection: WorkloadSelection, port_verifier: Verifier) -> Verifier:
    """The port's own, unless the port adds a constant or reaches its limit on sweeps."""
    task, sweeps = port_verifier.task, selection.intent.sweeps
    if not task.traits.added_constant and task.options.get("sweeps") == sweeps:
        return port_verifier
    traits = replace(task.traits, added_constant=None)
    return PortVerifier(replace(task, options=task.options | {"sweeps": sweeps}, traits=traits))
