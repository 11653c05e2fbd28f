"""Finds the operation and the arguments under which a port gives a recognisable result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, product

from sinkspec.conformance.identification.candidates import Candidate, iterate_candidates
from sinkspec.conformance.identification.closed_form_inference import infer_closed_form, is_loss
from sinkspec.conformance.identification.domain_inference import build_ordinary_call
from sinkspec.conformance.identification.name_hints import get_hints, is_op_suggested
from sinkspec.conformance.identification.prober import Evidence, Inference, Prober
from sinkspec.conformance.identification.signatures import Parameter, assign_parameter, get_value
from sinkspec.conformance.identification.transport_inference import infer_transport
from sinkspec.conformance.storage.convention import Constant, Convention, Domain
from sinkspec.spec.signatures import SIGNATURES

# For each operation. Most candidates raise at once, and the others each take tens of probes.
_MAX_CANDIDATES = 300
# Every operation gets its likeliest candidates before any gets its others.
_RUNNABLE_COUNTS = (2, 24)
ParameterLists = Sequence[Sequence[Parameter]]


def list_ops(op: str | None) -> list[str]:
    """The operations to try. A port of `sinkhorn` that takes point sets is one of `align`."""
    if op is None:
        return sorted(SIGNATURES, key=lambda name: name != "sinkhorn")
    return [op, "align"] if op == "sinkhorn" else [op]


def _list_sizes(prober: Prober, candidate: Convention) -> list[int]:
    """For a port of one size: the declared one, or those among its constants and mHC's."""
    if declared := prober.declarations.get_value("domain.size"):
        return [declared]
    values = [get_value(candidate, p) for p in prober.parameters if "count" not in get_hints(p)]
    return [x for x in dict.fromkeys([*values, 4]) if type(x) is int and 3 <= x <= 64]


def _iterate_domains(prober: Prober, candidate: Convention) -> Iterator[list[Domain]]:
    """A group is tried only if the port gave no result in the earlier groups."""
    single, batched = Domain(batch="none"), Domain(batch="one_axis")
    if candidate.op == "align" and not candidate.has_point_sets:
        yield [Domain()]
    elif candidate.op != "sinkhorn":
        yield [batched] if is_loss(candidate) else [single, batched]
    else:
        if not prober.declarations.get_value("domain.size"):
            yield [single, batched]
            yield [replace(batched, head_axis=True)]
        sizes = _list_sizes(prober, candidate)
        yield [replace(each, size=size) for size in sizes for each in (single, batched)]


def _infer_layout(prober: Prober, layout: Convention) -> Inference | None:
    declared_dtype = prober.declarations.get_value("domain.dtype")
    infer = infer_transport if layout.signature.is_transport else infer_closed_form
    # In float64 first, since a loop may never reach its threshold in float32.
    for dtype in [declared_dtype] if declared_dtype else ["float64", "float32"]:
        if prober.call_port(layout, build_ordinary_call(layout, dtype)):
            return infer(prober, layout, dtype)
    return None


def _infer_candidate(prober: Prober, candidate: Convention) -> Inference | None:
    """The best inference over the array layouts, or None if the port gives no usable result."""
    inferences = []
    for domains in _iterate_domains(prober, candidate):
        for domain in domains:
            if inference := _infer_layout(prober, replace(candidate, domain=domain)):
                if inference.evidence >= Evidence.EXPLAINED:
                    return inference
                inferences.append(inference)
        if inferences:
            break
    return max(inferences, key=lambda each: each.evidence, default=None)


def _iterate_switches(
    prober: Prober, candidate: Convention
) -> Iterator[tuple[Parameter, Constant]]:
    """Changes of one optional parameter that may turn off something beside the operation."""
    for parameter in prober.parameters:
        value, hints = get_value(candidate, parameter), get_hints(parameter)
        if isinstance(value, bool):
            yield parameter, not value
        elif value and "offset" in hints:
            yield parameter, 0.0
        elif value not in (None, 1) and "eps" in hints and not candidate.signature.is_transport:
            yield parameter, 1.0


def _try_switches(prober: Prober, candidate: Convention) -> Inference | None:
    for parameter, value in _iterate_switches(prober, candidate):
        inference = _infer_candidate(prober, assign_parameter(candidate, parameter, constant=value))
        if inference and inference.is_near:
            if not parameter.is_required:
                inference.notes.append(
                    f"With its default {parameter.name}={parameter.default!r}, no convention fits. "
                    f"This one passes {parameter.name}={value!r}."
                )
            return inference
    return None


def _iterate_inferences(
    prober: Prober, parameters: Sequence[Parameter], candidates: Iterable[Candidate]
) -> Iterator[Inference]:
    is_first = True
    for _, candidate in islice(candidates, _MAX_CANDIDATES):
        prober.parameters = [p for p in parameters if not prober.declarations.is_declared(p)]
        if inference := _infer_candidate(prober, candidate):
            if is_first and not (inference.is_near or inference.causes):
                inference = _try_switches(prober, candidate) or inference
            is_first = False
            yield inference


def _start_searches(
    prober: Prober, function_name: str, ops: Sequence[str], parameter_lists: ParameterLists
) -> list[Iterator[Inference]]:
    """One for each operation and list of parameters, in the order that the names suggest."""
    searches = []
    for op, parameters in product(ops, parameter_lists):
        hints = {hint for parameter in parameters for hint in get_hints(parameter)}
        has_samples = {"positive", "negative"} <= hints and "triplet_loss" in ops
        candidates = iterate_candidates(op, parameters, prober.declarations)
        if not (has_samples and SIGNATURES[op].is_transport) and (first := next(candidates, None)):
            rank = not is_op_suggested(op, function_name), first.penalty
            inferences = _iterate_inferences(prober, parameters, chain([first], candidates))
            searches.append((rank, inferences))
    return [inferences for _, inferences in sorted(searches, key=lambda search: search[0])]


def search_conventions(
    prober: Prober, function_name: str, ops: Sequence[str], parameter_lists: ParameterLists
) -> Inference | None:
    """The inference with the most evidence. Among equal ones, the names decide."""
    searches, best = _start_searches(prober, function_name, ops, parameter_lists), None
    for count in _RUNNABLE_COUNTS:
        for search in searches:
            for inference in islice(search, count):
                if inference.evidence >= Evidence.EXPLAINED:
                    return inference
                best = inference if best is None or inference.evidence > best.evidence else best
            if best and best.evidence is Evidence.NORMALIZED:  # the operation is known
                searches = [search]
                break
    return best
