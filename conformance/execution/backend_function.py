"""Calls a backend's public functions, and NumPy's explicit `_vjp` functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sinkspec.conformance.cases.case import TRANSPORT_DISTANCE_OPTIONS, OperationCall
from sinkspec.spec.signatures import SIGNATURES

NamedArrays = dict[str, Any]
"""A framework's arrays, by argument or output name."""


def get_backend_function(backend: Any, name: str) -> Callable[..., Any]:
    """A backend may lack an operation, such as one added after it was written."""
    if not hasattr(backend, name):
        raise NotImplementedError(f"the backend does not implement {name}")
    return getattr(backend, name)


def has_explicit_vjp(backend: Any) -> bool:
    return any(hasattr(backend, f"{op}_vjp") for op in SIGNATURES)


def _build_keywords(options: dict[str, Any], arrays: NamedArrays) -> dict[str, Any]:
    keywords = {**options, **arrays}
    if "init_f" in keywords:
        keywords["init"] = keywords.pop("init_f"), keywords.pop("init_g")
    return keywords


def _build_transport_distance(backend: Any, engine: str) -> Callable[[Any, Any], Any]:
    sinkhorn = get_backend_function(backend, "sinkhorn")
    cosine_cost = get_backend_function(backend, "cosine_cost")

    def compute_distance(f: Any, g: Any) -> Any:
        cost = cosine_cost(f, g, engine=engine)
        return sinkhorn(cost, engine=engine, **TRANSPORT_DISTANCE_OPTIONS).transport_cost

    return compute_distance


def _compute_transport_distance_vjp(backend: Any, engine: str, f: Any, g: Any) -> tuple[Any, Any]:
    cost, cost_pullback = get_backend_function(backend, "cosine_cost_vjp")(f, g, engine=engine)
    result, transport_pullback = get_backend_function(backend, "sinkhorn_vjp")(
        cost, engine=engine, **TRANSPORT_DISTANCE_OPTIONS
    )

    def pull_back(cotangent: Any) -> Any:
        return cost_pullback(transport_pullback(transport_cost=cotangent).cost)

    return result.transport_cost, pull_back


def bind_backend_function(
    backend: Any, call: OperationCall, engine: str
) -> Callable[[NamedArrays], NamedArrays]:
    """The operation with the options of `call`, as a function that a framework can trace."""
    function, options = get_backend_function(backend, call.op), {**call.options, "engine": engine}
    if call.uses_transport_distance:
        options["distance"] = _build_transport_distance(backend, engine)
    is_transport, output_name = call.signature.is_transport, call.primary_output_name

    def compute_outputs(arrays: NamedArrays) -> NamedArrays:
        result = function(**_build_keywords(options, arrays))
        return result._asdict() if is_transport else {output_name: result}

    return compute_outputs


def compute_explicit_vjp(
    backend: Any, call: OperationCall, engine: str, arrays: NamedArrays, cotangents: NamedArrays
) -> NamedArrays:
    keywords = _build_keywords({**call.options, "engine": engine}, arrays)
    if call.uses_transport_distance:
        keywords["distance"] = partial(_compute_transport_distance_vjp, backend, engine)
    _, pullback = get_backend_function(backend, f"{call.op}_vjp")(**keywords)
    if not call.signature.is_transport:
        gradients = pullback(cotangents[call.primary_output_name])
        return dict(zip(call.signature.required_names, gradients, strict=True))
    gradients = pullback(**cotangents)
    return {name: getattr(gradients, name) for name in call.differentiable_names}
