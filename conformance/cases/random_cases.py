"""The seeded cases of `sinkspec fuzz --impl`, for any operation."""

from dataclasses import replace

import numpy as np

from sinkspec.conformance.cases.case import WEIGHT_NAMES, Case, OperationCall, Rng
from sinkspec.conformance.cases.random_problems import draw_problem
from sinkspec.spec import alignment, transport
from sinkspec.spec.arrays import to_float64
from sinkspec.spec.operations import Arrays
from sinkspec.spec.signatures import SIGNATURES, Batching, Signature

# An ordinary problem is one that this many unaccelerated sweeps solve to this residual.
_ORDINARY_SWEEPS, _ORDINARY_RESIDUAL = 50, 1e-10
_MAX_ORDINARY_EXPONENT = 30
_MAX_BATCH_SIZE, _MAX_POINT_COUNT, _MAX_FEATURE_COUNT = 6, 40, 64


def _draw_size(rng: Rng, largest: int, smallest: int = 1) -> int:
    """Log-uniform, so that the smallest sizes are common."""
    return int(smallest * ((largest + 1) / smallest) ** rng.random())


def _simplify_problem(rng: Rng, call: OperationCall) -> Arrays:
    """Keeps the problem's structure, but with costs in [0, 2] and no small weight."""
    cost = to_float64(call.arrays["cost"])
    finite = cost[np.isfinite(cost)] if np.isfinite(cost).any() else np.zeros(1)
    cost = (np.minimum(cost, finite.max()) - finite.min()) / (np.ptp(finite) or 1)
    arrays = {"cost": cost * rng.uniform(0.5, 2)}
    for name in WEIGHT_NAMES:
        weights = to_float64(call.arrays[name])
        arrays[name] = (weights / weights.sum() + 1 / len(weights)) / 2
    return arrays


def _stack_permutations(rng: Rng, arrays: Arrays) -> Arrays:
    """A batch of problems that differ in the order of their points."""
    problems = []
    for _ in range(_draw_size(rng, _MAX_BATCH_SIZE)):
        rows, columns = map(rng.permutation, arrays["cost"].shape)
        problems.append([arrays["cost"][rows][:, columns], arrays["a"][rows], arrays["b"][columns]])
    return dict(zip(arrays, map(np.stack, zip(*problems, strict=True)), strict=True))


def _draw_features(rng: Rng, signature: Signature, is_ordinary: bool) -> Arrays:
    """Normal samples. Unless they are ordinary, they have a random scale and offset."""
    specs = [signature.get_array(name) for name in signature.required_names]
    sizes = {name: _draw_size(rng, _MAX_BATCH_SIZE) for name in signature.batch_dimensions}
    # In few dimensions some points nearly coincide, which is an edge case.
    sizes["D"] = _draw_size(rng, _MAX_FEATURE_COUNT, 16 if is_ordinary else 2)
    for name in (name for spec in specs for name in spec.core_dimensions):
        sizes.setdefault(name, _draw_size(rng, _MAX_POINT_COUNT))
    if signature.batching is not Batching.BROADCAST:
        batch_shape = [_draw_size(rng, _MAX_POINT_COUNT)]
    else:
        has_batch = not signature.batch_dimensions and rng.random() < 0.5
        batch_shape = [_draw_size(rng, _MAX_BATCH_SIZE)] * has_batch
    scale = rng.uniform(0.2, 0.6) if is_ordinary else 10 ** rng.uniform(-3, 3)
    offset = 0 if is_ordinary or rng.random() < 0.5 else scale * 10 ** rng.uniform(0, 3)
    arrays = {
        spec.name: offset
        + scale * rng.normal(size=[*batch_shape, *map(sizes.__getitem__, spec.core_dimensions)])
        for spec in specs
    }
    is_distances = signature.batching is Batching.PAIRED
    return {name: abs(array) for name, array in arrays.items()} if is_distances else arrays


def _draw_ordinary_eps(rng: Rng, arrays: Arrays) -> float:
    cost, a, b = arrays["cost"], arrays.get("a"), arrays.get("b")
    eps = max(cost.max(), 0.5) / _MAX_ORDINARY_EXPONENT ** rng.random()
    while (
        transport.sinkhorn(cost, a, b, eps=eps, sweeps=_ORDINARY_SWEEPS).residual
        > _ORDINARY_RESIDUAL
    ).any():
        eps *= 1.5
    return float(eps)


def draw_case(op: str, seed: int, index: int, level: str) -> Case:
    """Ordinary inputs at the level "core". At "full", those of `sinkhorn` are a backend's.

    The case has both dtypes, and the same name for every index.
    """
    signature, is_ordinary = SIGNATURES[op], level == "core"
    rng, options = np.random.default_rng([seed, index, 1]), {}
    if "cost" in signature.required_names:
        call = draw_problem(seed, index)
        arrays, options = call.arrays, dict(call.options)
        if is_ordinary:
            arrays = _simplify_problem(rng, call)
            options["eps"] = _draw_ordinary_eps(rng, arrays)
        else:  # the weights may have been normalised in float32, and now be checked in float64
            arrays = arrays | {k: (w := to_float64(arrays[k])) / w.sum() for k in WEIGHT_NAMES}
        if rng.random() < 0.5:
            arrays = _stack_permutations(rng, arrays)
    else:
        arrays = _draw_features(rng, signature, is_ordinary)
        if signature.is_transport:
            problem = {
                "cost": alignment.to_transport_arguments(arrays["visual"], arrays["text"])["cost"]
            }
            options["eps"] = (
                _draw_ordinary_eps(rng, problem) if is_ordinary else 10 ** rng.uniform(-3, 1)
            )
    case = Case(op, "random", f"problem {index} of seed {seed}", lambda _: arrays, options)
    if signature.is_transport and not is_ordinary:  # tol does not determine these derivatives
        return replace(case, traits=replace(case.traits, wrt=()))
    return case
