"""Infers which shapes and dtypes a port accepts, and whether it overwrites its inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.conventions import batches
from sinkspec.conformance.diagnosis.hypotheses import compute_relative_error
from sinkspec.conformance.execution.protocol import ExecutionResult
from sinkspec.conformance.identification import probe_inputs
from sinkspec.conformance.identification.closed_form_inference import infer_loss_batch_axes, is_loss
from sinkspec.conformance.identification.prober import Inference, Prober
from sinkspec.conformance.identification.transport_inference import MAX_MILD_RESIDUAL, fit_scale
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.check_results import CheckName
from sinkspec.conformance.storage.convention import Convention

# A port that stops by a rule over the whole batch differs by less. That is a fault, not a domain.
_MAX_BATCHING_ERROR = 0.1


def _replace_domain(convention: Convention, **changes: Any) -> Convention:
    return replace(convention, domain=replace(convention.domain, **changes))


def build_ordinary_call(convention: Convention, dtype: str) -> OperationCall:
    if convention.signature.is_transport:
        return probe_inputs.build_mild_call(convention, dtype)
    batch_shape = probe_inputs.get_port_batch_shape(convention)
    return probe_inputs.build_closed_form_call(
        convention, dtype, batch_shape or (3,) * is_loss(convention)
    )


def has_expected_shapes(result: ExecutionResult, call: OperationCall) -> bool:
    shapes = call.signature.infer_output_shapes(call.array_shapes, call.options)
    outputs = {name: x for name, x in result.outputs.items() if name != "converged"}
    return bool(outputs) and all(x.shape == shapes[name] for name, x in outputs.items())


def _infer_dtype(prober: Prober, convention: Convention) -> Convention:
    """A float64 result in lower precision is a fault. A result in float32 states a domain."""
    narrow, wide = (
        prober.execute_call(convention, build_ordinary_call(convention, dtype))
        for dtype in ("float32", "float64")
    )
    if narrow.outputs and "float64" not in wide.dtypes.values():
        return _replace_domain(convention, dtype="float32")
    return (
        _replace_domain(convention, dtype="float64")
        if narrow.error and wide.outputs
        else convention
    )


def _infer_square(prober: Prober, inference: Inference, convention: Convention) -> Convention:
    call = probe_inputs.build_mild_call(convention, inference.dtype, probe_inputs.RECTANGLE)
    result = prober.execute_call(convention, call)
    if not result.outputs or convention.domain.size:
        return _replace_domain(convention, square=True)
    if not inference.is_near:
        return convention
    if set(roles.PLAN_ROLES) & set(convention.returns.roles):
        rescaled, errors = fit_scale(prober, convention, call)
        if sum(errors) < MAX_MILD_RESIDUAL:
            return rescaled
    else:
        expected = Oracle(call).expected
        names = result.outputs.keys() & {"plan", "transport_cost", "objective"}
        errors = [abs(result.outputs[k].mean() / expected[k].mean() - 1) for k in names]
        if min(errors, default=np.inf) < MAX_MILD_RESIDUAL:
            return convention
    return _replace_domain(convention, square=True)


def _compute_first_output(
    prober: Prober, convention: Convention, call: OperationCall
) -> np.ndarray | None:
    """The first problem's main output, if every output has its shape."""
    result = prober.execute_call(convention, call)
    if not has_expected_shapes(result, call):
        return None
    name = next(spec.name for spec in call.signature.outputs if spec.name in result.outputs)
    return result.outputs[name][(0,) * len(batches.get_batch_shape(call))]


def _infer_batch(prober: Prober, inference: Inference, convention: Convention) -> Convention:
    """Compares the port's results for one problem alone, and within a batch of different ones."""
    single, many = (_replace_domain(convention, batch=kind) for kind in ("none", "one_axis"))
    batch = build_ordinary_call(many, inference.dtype)
    if convention.signature.is_transport and not convention.domain.square:
        # Wrong axes broadcast less easily in a rectangle.
        batch = probe_inputs.build_mild_call(many, inference.dtype, probe_inputs.RECTANGLE)
    name = batch.signature.required_names[0]
    rolled = [np.roll(array, index, 0) for index, array in enumerate(batch.arrays[name])]
    batch = batch.replace_arrays(**{name: rolled})
    (first,) = batches.split_batch(batch, 1)
    alone = _compute_first_output(prober, single, first)
    among = _compute_first_output(prober, many, batch)
    if alone is not None and among is not None:
        if compute_relative_error(among, alone) >= _MAX_BATCHING_ERROR:
            return convention  # only the layout in which the port was recognised is right
    elif among is None:
        # A port that accepts only batches may average its values over them.
        is_single = convention.domain.batch == "none"
        return single if is_single else _replace_domain(many, max_batch_size=1)
    # A batch of one that returns a wrong shape is a fault. One that raises is outside the domain.
    one = first if convention.has_point_sets else batches.flatten_batch(first)
    return _replace_domain(
        convention,
        batch="one_axis" if alone is None else "any",
        min_batch_size=None if prober.execute_call(many, one).outputs else 2,
    )


def infer_domain(prober: Prober, inference: Inference) -> None:
    """Updates `inference`."""
    convention = _infer_dtype(prober, inference.convention)
    inference.dtype = (
        prober.declarations.get_value("domain.dtype") or convention.domain.dtype or inference.dtype
    )
    result = prober.execute_call(convention, build_ordinary_call(convention, inference.dtype))
    if CheckName.CHANGED_INPUTS in result.violations:
        convention = replace(
            convention, deviations=replace(convention.deviations, overwrites_inputs=True)
        )
    inference.convention = convention
    if is_loss(convention):
        inference.convention = infer_loss_batch_axes(prober, inference)
    elif convention.op != "align" or convention.has_point_sets:
        if convention.signature.is_transport:
            convention = _infer_square(prober, inference, convention)
        has_heads = convention.domain.head_axis
        inference.convention = (
            convention if has_heads else _infer_batch(prober, inference, convention)
        )
