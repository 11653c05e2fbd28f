"""Small inputs from whose results a convention can be read."""

import numpy as np

from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.cases.case import WEIGHT_NAMES
from sinkspec.conformance.identification.prober import Returned
from sinkspec.conformance.port_inputs import apply_convention
from sinkspec.conformance.storage.convention import Convention
from sinkspec.spec import costs
from sinkspec.spec.operations import Arrays

SQUARE, RECTANGLE = (6, 6), (4, 8)
_FEATURE_COUNT = 5
_PROBE_EPS = 0.25
# A port that squeezes its arrays cannot take a batch of one.
_BATCH_SIZE, _CLASS_COUNT = 3, 2
# Far from uniform, different on the two sides, and with half of the mass in each half.
_WEIGHT_PATTERNS = {"a": (6.0, 2.0, 1.0, 3.0), "b": (1.0, 3.0, 7.0, 2.0)}


def get_port_batch_shape(convention: Convention) -> tuple[int, ...]:
    """That of a probe, as the port sees it."""
    if convention.op == "align" and not convention.has_point_sets:
        return (_BATCH_SIZE, _CLASS_COUNT)
    if convention.domain.batch != "one_axis":
        return ()
    return (convention.domain.max_batch_size or _BATCH_SIZE,)


def get_square_shape(convention: Convention) -> tuple[int, int]:
    return (size, size) if (size := convention.domain.size) else SQUARE


def select_first_items(returned: Returned, convention: Convention) -> Returned:
    """The items for a probe's first problem. One that lacks the batch axes is unchanged."""
    shape = get_port_batch_shape(convention) + (1,) * convention.domain.head_axis
    return Returned(
        {
            key: x[(0,) * len(shape)] if x is not None and x.shape[: len(shape)] == shape else x
            for key, x in returned.items.items()
        }
    )


def get_probe_eps(convention: Convention) -> float:
    return (convention.has_fixed_eps and convention.eps) or _PROBE_EPS


def _build_weights(convention: Convention, side: str, count: int) -> np.ndarray:
    pattern = _WEIGHT_PATTERNS[side] if convention.get_weight_kind(side) == "any" else (1.0,)
    weights = np.resize(np.resize(pattern, max(count // 2, 1)), count)
    return weights / weights.sum()


def build_transport_call(convention: Convention, dtype: str, arrays: Arrays) -> OperationCall:
    """`arrays` has the cost or the two point sets of one problem. A batch holds copies of it."""
    batch_shape = get_port_batch_shape(convention)
    if convention.op == "align":
        batch_shape = (*batch_shape, 1, 1)[:2]
        counts = [len(points) for points in arrays.values()]
        leading_shapes = {"visual": batch_shape[:1], "text": batch_shape[1:]}
    else:
        counts, leading_shapes = list(arrays["cost"].shape), {}
    if any(convention.get_weight_kind(side) != "uniform" for side in WEIGHT_NAMES):
        sides = zip(WEIGHT_NAMES, counts, strict=True)
        arrays = arrays | {side: _build_weights(convention, side, count) for side, count in sides}
    copies = {
        name: np.broadcast_to(array, (*leading_shapes.get(name, batch_shape), *array.shape))
        for name, array in arrays.items()
    }
    call = OperationCall(convention.op, {}, {"eps": get_probe_eps(convention)}, dtype)
    return apply_convention(convention, call.replace_arrays(**copies))


def draw_transport_arrays(
    convention: Convention, scale: float, shape: tuple[int, int] = SQUARE, seed: int = 0
) -> Arrays:
    """A positive matrix up to `scale`, or point sets with squared distances of about that size."""
    rng, shape = (
        np.random.default_rng(seed),
        get_square_shape(convention) if convention.domain.size else shape,
    )
    if convention.op == "sinkhorn":
        return {"cost": scale * rng.uniform(0.1, 1, shape)}
    visual, text = (
        rng.normal(size=(count, _FEATURE_COUNT)) * (scale / 16) ** 0.5 for count in shape
    )
    return {"visual": visual, "text": text}


def build_mild_call(
    convention: Convention, dtype: str, shape: tuple[int, int] = SQUARE, seed: int = 0
) -> OperationCall:
    """A problem that one sweep nearly solves. Each further seed has smaller costs."""
    scale = get_probe_eps(convention) / 3**seed
    if convention.distance == "euclidean":
        scale = scale**2
    arrays = draw_transport_arrays(convention, scale, shape, seed)
    if convention.op == "align" and convention.distance in (None, "cosine"):
        arrays = {name: points + 0.5 for name, points in arrays.items()}  # in a narrow cone
    return build_transport_call(convention, dtype, arrays)


def build_slow_call(convention: Convention, dtype: str, gap: float) -> OperationCall:
    """A problem whose iterates stay distinct for about exp(gap / 2) sweeps.

    Its kernel is block triangular, apart from entries of exp(−gap).
    """
    rng, eps = np.random.default_rng(1), get_probe_eps(convention)
    cost = rng.random(get_square_shape(convention))
    half = len(cost) // 2
    if convention.op == "sinkhorn":
        cost[:half, half:] += gap
        return build_transport_call(convention, dtype, {"cost": eps * cost})
    distance = convention.distance or "cosine"
    positions = np.repeat([[0, 1], [0.5, 1.5]], half, 1)[..., None]
    noise = 0.03 * rng.normal(size=(2, 2 * half, _FEATURE_COUNT))

    def place_points(step: float) -> np.ndarray:
        coordinates = step * (positions * np.eye(_FEATURE_COUNT)[0] + noise)
        if distance != "cosine":
            return coordinates
        angles = coordinates[..., :1]
        return np.concatenate([np.cos(angles), np.sin(angles), coordinates[..., 2:]], -1)

    def get_gap_error(step: float) -> float:
        cost = getattr(costs, f"{distance}_cost")(*place_points(step))
        return abs((cost[0, -1] + cost[-1, 0] - cost[0, 0] - cost[-1, -1]) / eps - gap)

    step = min(np.geomspace(0.01, 2 if distance == "cosine" else 100, 100), key=get_gap_error)
    visual, text = place_points(step)
    return build_transport_call(convention, dtype, {"visual": visual, "text": text})


def build_closed_form_call(
    convention: Convention, dtype: str, batch_shape: tuple[int, ...]
) -> OperationCall:
    """An input of a loss or a cost."""
    rng, signature, arrays = np.random.default_rng(0), convention.signature, {}
    sizes = dict(zip("MN", RECTANGLE, strict=True))
    for name in signature.required_names:
        core_shape = [
            sizes.get(k, _FEATURE_COUNT) for k in signature.get_array(name).core_dimensions
        ]
        array = rng.normal(size=(*batch_shape, *core_shape))
        arrays[name] = array / 2 if core_shape else abs(array)
    call = OperationCall(convention.op, {}, {}, dtype).replace_arrays(**arrays)
    return apply_convention(convention, call)
