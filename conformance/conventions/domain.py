"""The problems that a port accepts under its convention, and how any other becomes one of them.

Adapting keeps a case's difficulty. A point's weight becomes its number of copies, a fixed eps
rescales the cost, and a rectangle becomes square by splitting points.
"""

import math
from dataclasses import replace

import numpy as np

from sinkspec.conformance.cases import OperationCall, problems
from sinkspec.conformance.cases.case import WEIGHT_NAMES
from sinkspec.conformance.conventions import batches
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention
from sinkspec.spec import costs, rules
from sinkspec.spec.arrays import divide_or_zero, to_float64
from sinkspec.spec.problem import fill_weights

# The part of a dtype's exponent range that a Gibbs kernel may use. Its scalings need the rest.
_KERNEL_RANGE_FRACTION = 0.7
_MASKED_FRACTION = 0.25
_SIDE_NAMES = {"a": "row", "b": "column"}


def find_domain_violation(
    convention: Convention, call: OperationCall, check_batch: bool = True
) -> str | None:
    """Why the port cannot be given this problem, if it cannot.

    `check_batch=False` is for a caller that itself loops over a batch, or adds a batch axis.
    """
    domain, sizes = convention.domain, call.signature.resolve_sizes(call.array_shapes)
    if domain.dtype not in (None, call.dtype):
        return f"the port accepts only {domain.dtype}, not {call.dtype}"
    if check_batch and (violation := _find_batch_violation(convention, sizes.batch_shape)):
        return violation
    if not call.signature.is_transport:
        return None
    shape, eps = (sizes.dimensions["M"], sizes.dimensions["N"]), _get_eps(call)
    if domain.size and shape != (domain.size, domain.size):
        return f"the port accepts only {domain.size}×{domain.size}, not {shape[0]}×{shape[1]}"
    if domain.square and shape[0] != shape[1]:
        return f"the port accepts only square problems, not {shape[0]}×{shape[1]}"
    if eps == 0 or (convention.has_fixed_eps and eps != convention.eps):
        accepted = f"eps {convention.eps:g}" if convention.has_fixed_eps else "a positive eps"
        return f"the port solves only at {accepted}, not at {eps:g}"
    given = [to_float64(call.arrays[k]) if k in call.arrays else None for k in WEIGHT_NAMES]
    for side, weights in zip(WEIGHT_NAMES, fill_weights(shape, *given), strict=True):
        kind, tolerance = convention.get_weight_kind(side), 8 * rules.MACHINE_EPSILON[call.dtype]
        support = weights > 0 if kind == "mask" else np.ones(weights.shape)
        if kind != "any" and not np.allclose(weights, _normalize(support), tolerance, 0):
            return f"the port accepts only uniform {_SIDE_NAMES[side]} weights of mass 1"
    if convention.find_role(["gibbs_kernel"]):
        largest = abs(_select_used_costs(call)).max(initial=0) / eps
        if largest > _get_exponent_range(call.dtype):
            return (
                f"the Gibbs kernel is outside the range of {call.dtype}: |C|/eps is {largest:.0f}"
            )
    return None


def _find_batch_violation(convention: Convention, batch_shape: tuple[int, ...]) -> str | None:
    domain, count = convention.domain, math.prod(batch_shape)
    if convention.has_point_sets:
        batch_shape = () if count == 1 and domain.batch != "one_axis" else (count,)
    elif convention.signature.batch_dimensions:
        return None
    is_loss = "reduction" in convention.signature.options
    ranks = {"none": [0], "one_axis": [1], "any": [len(batch_shape)] if is_loss else [0, 1]}
    if len(batch_shape) not in ranks[domain.batch]:
        accepted = {"none": "no", "one_axis": "exactly one", "any": "at most one"}[domain.batch]
        return f"the port accepts {accepted} batch axis, not the batch shape {batch_shape}"
    if batch_shape and _clip_batch_size(convention, count) != count:
        return f"the port does not accept a batch of {count}"
    return None


def adapt_to_domain(convention: Convention, call: OperationCall) -> OperationCall | None:
    """A similar call in the domain, or None for another dtype or an impossible empty batch.

    A call of `sinkhorn` must have both weights, with the cost's batch shape.
    """
    if convention.domain.dtype not in (None, call.dtype):
        return None
    if convention.has_point_sets:
        return _adapt_point_sets(convention, call)
    if call.signature.batch_dimensions:
        return _replace_eps(call, convention.eps) if convention.has_fixed_eps else call
    adapted = adapt_batch_shape(convention, call)
    if adapted is None or not call.signature.is_transport:
        return adapted
    return _adapt_cost_scale(convention, _adapt_weights(convention, adapted))


def _get_eps(call: OperationCall) -> float:
    return call.options.get("eps", call.signature.options.get("eps"))


def _replace_eps(call: OperationCall, eps: float | None) -> OperationCall:
    return replace(call, options={**call.options, "eps": eps})


def _normalize(weights: np.ndarray) -> np.ndarray:
    return divide_or_zero(weights * 1.0, weights.sum(-1, keepdims=True))


def _clip_batch_size(convention: Convention, size: int) -> int:
    domain = convention.domain
    return min(max(size, domain.min_batch_size or 0), domain.max_batch_size or 2**62)


def adapt_batch_shape(convention: Convention, call: OperationCall) -> OperationCall | None:
    """Selects or repeats whole problems, and changes none."""
    batch_shape = batches.get_batch_shape(call)
    if call.signature.batch_dimensions or not _find_batch_violation(convention, batch_shape):
        return call
    if convention.domain.batch == "none":
        return batches.select_first_problem(call)
    count = math.prod(batch_shape)
    if (size := _clip_batch_size(convention, count)) == count:
        return batches.flatten_batch(call)
    return batches.resize_batch(call, size) if count else None


def _resample_points(weights: np.ndarray, count: int) -> np.ndarray:
    """The indices of `count` points of equal weight, at the quantiles of each problem's weights."""
    usable = np.where(np.isfinite(weights) & (weights > 0), weights, 0)
    usable = np.where(usable.any(-1, keepdims=True), usable, 1)
    quantiles = (np.arange(count) + 0.5) / count
    return (_normalize(usable).cumsum(-1)[..., None, :] < quantiles[:, None]).sum(-1)


def _mask_last_points(shape: tuple[int, ...]) -> np.ndarray:
    is_kept = np.arange(shape[-1]) < shape[-1] - int(_MASKED_FRACTION * shape[-1])
    return _normalize(np.broadcast_to(is_kept, shape))


def _adapt_side(kind: str, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of one side's `count` new points, and their weights."""
    shape = (*weights.shape[:-1], count)
    if kind == "any" or (kind == "mask" and (weights == 0).any()):
        indices = np.arange(count) * weights.shape[-1] // count
        split = weights[..., indices] / np.bincount(indices)[indices]
        if count < weights.shape[-1]:  # each point takes the weights up to the next one
            split = np.add.reduceat(weights, indices, -1)
        return np.broadcast_to(indices, shape), split if kind == "any" else _normalize(split > 0)
    new_weights = _mask_last_points(shape) if kind == "mask" else np.full(shape, 1 / count)
    return _resample_points(weights, count), new_weights


def _adapt_weights(convention: Convention, call: OperationCall) -> OperationCall:
    cost, arrays = call.arrays["cost"], {}
    kinds = [convention.get_weight_kind(side) for side in WEIGHT_NAMES]
    domain, counts = convention.domain, cost.shape[-2:]
    if domain.square or domain.size:
        counts = (domain.size or max(counts),) * 2
    if kinds == ["any", "any"] and tuple(counts) == cost.shape[-2:]:
        return call
    for side, kind, count, axis in zip(WEIGHT_NAMES, kinds, counts, (-2, -1), strict=True):
        indices, weights = _adapt_side(kind, to_float64(call.arrays[side]), count)
        cost = np.take_along_axis(cost, np.expand_dims(indices, -3 - axis), axis)
        arrays[side] = weights if kinds == ["any", "any"] else _normalize(weights)
    return call.replace_arrays(cost=cost, **arrays)


def _select_used_costs(call: OperationCall) -> np.ndarray:
    """The finite costs between points that have weight."""
    cost = to_float64(call.arrays["cost"])
    a, b = fill_weights(cost.shape, *map(call.arrays.get, WEIGHT_NAMES))
    is_used = np.isfinite(cost) & (a > 0)[..., :, None] & (b > 0)[..., None, :]
    return np.broadcast_to(cost, is_used.shape)[is_used]


def _get_exponent_range(dtype: str) -> float:
    return -math.log(np.finfo("float32" if dtype == "bfloat16" else dtype).tiny)


def _adapt_cost_scale(convention: Convention, call: OperationCall) -> OperationCall:
    cost, eps = to_float64(call.arrays["cost"]), _get_eps(call)
    role = convention.find_role(roles.MATRIX_ROLES)
    if convention.has_fixed_eps and convention.eps:
        return _replace_eps(call.replace_arrays(cost=cost * (convention.eps / eps)), convention.eps)
    if role == "gibbs_kernel":
        used = _select_used_costs(call)
        limit = _KERNEL_RANGE_FRACTION * _get_exponent_range(call.dtype) * eps
        if abs(used).max(initial=0) > 1.01 * limit:
            cost = (cost - used.min()) * (limit / max(np.ptp(used), limit))
    # Logits and kernels are never integers.
    return call if role in ("cost", "scores") else call.replace_arrays(cost=cost)


def _adapt_point_sets(convention: Convention, call: OperationCall) -> OperationCall | None:
    visual, text = (to_float64(call.arrays[name]) for name in call.signature.required_names)
    if not (count := len(visual) * len(text)):
        return None
    size = 1 if convention.domain.batch == "none" else _clip_batch_size(convention, count)
    if size != count:
        visual, text = visual[np.arange(size) % len(visual)], text[:1]
    if convention.domain.square:
        point_count = max(visual.shape[1], text.shape[1])
        visual, text = (x[:, np.arange(point_count) % x.shape[1]] for x in (visual, text))
    eps = convention.eps if convention.has_fixed_eps and convention.eps else _get_eps(call)
    if (distance := convention.distance or "cosine") != "cosine":
        # The same mean of C / eps as the case has with its cosine cost.
        target = costs.cosine_cost(visual[:, None], text).mean() * eps / _get_eps(call)
        actual = getattr(costs, f"{distance}_cost")(visual[:, None], text).mean()
        factor = (target / actual) ** (0.5 if distance == "sqeuclidean" else 1)
        visual, text = factor * visual, factor * text
    arrays, rng = {"visual": visual, "text": text}, np.random.default_rng(0)
    kinds = [convention.get_weight_kind(side) for side in WEIGHT_NAMES]
    for side, kind, points in zip(WEIGHT_NAMES, kinds, (visual, text), strict=True):
        shape = (len(visual), len(text), points.shape[1])
        if kind == "any":
            arrays[side] = problems.draw_weights(rng, *shape)
        elif kinds != ["uniform", "uniform"]:
            arrays[side] = (
                _mask_last_points(shape) if kind == "mask" else _normalize(np.ones(shape))
            )
    wrt = () if call.traits.wrt == () else call.signature.required_names
    return _replace_eps(call.replace_arrays(**arrays), eps).replace_traits(wrt=wrt)
