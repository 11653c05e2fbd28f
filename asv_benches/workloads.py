"""The named tasks. Costs come from real image patches and colours, in float32.

No text is involved: a synthetic prompt is the mean of eight patch features.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from sinkspec.asv_benches.measurement.task import Task
from sinkspec.conformance import samples

# Increase this when a workload changes: asv then starts a new series.
VERSION = "1"

Workloads = dict[str, Callable[[], Task]]


def _build_task(op: str, *arrays: np.ndarray, backward: bool = False, **options: object) -> Task:
    return Task(op, tuple(np.array(x, np.float32, order="C") for x in arrays), options, backward)


def _sample_features(
    image_count: int, patch_count: int, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    visual = samples.draw_images(image_count, patch_count, rng)
    return visual, samples.draw_prompts(class_count, 4, rng)


def build_prompts(image_count: int = 32, patch_count: int = 49, eps: float = 0.1) -> Task:
    """Every image against each of 100 classes of 4 prompts."""
    features = _sample_features(image_count, patch_count, 100)
    similarity = np.einsum("bmd,cnd->bcmn", *features, optimize=True)
    return _build_task("sinkhorn", 1 - similarity.reshape(-1, patch_count, 4), eps=eps)


def build_single() -> Task:
    return _build_task("sinkhorn", build_prompts(1).arrays[0][0], eps=0.1)


def build_mixing(batch_size: int = 65_536) -> Task:
    cost = np.random.default_rng(0).standard_normal((batch_size, 4, 4))
    return _build_task("sinkhorn", cost, eps=1.0)


def build_pairs(image_count: int = 8) -> Task:
    """Each of `image_count` images against as many others, from all four photographs."""
    features = samples.patch_features()
    left, right = features[0::2][:image_count], features[1::2][:image_count]
    return _build_task("sinkhorn", 1 - (left[:, None] @ right.mT).reshape(-1, 196, 196), eps=0.05)


def build_colours(point_count: int = 2048, eps: float = 0.05) -> Task:
    left, right = samples.load_colours(point_count)
    return _build_task("sinkhorn", ((left[:, None] - right) ** 2).sum(-1), eps=eps)


def build_loss(count: int = 10**6) -> Task:
    distances = np.random.default_rng(0).gamma(2.0, size=(2, count))
    return _build_task("distance_ratio_loss", *distances, backward=True)


def build_training_step(grad: str, image_count: int = 32, class_count: int = 100) -> Task:
    """A training step of PLOT's head: from features to costs, transport and back."""
    features = _sample_features(image_count, 49, class_count)
    return _build_task("align", *features, backward=True, eps=0.1, grad=grad)


def build_triplets(count: int = 1024) -> Task:
    patches = np.concatenate(samples.patch_features())
    indices = np.random.default_rng(0).permutation(len(patches))[: 3 * count]
    return _build_task("triplet_loss", *patches[indices].reshape(3, count, -1))


def build_pairwise_cost(op: str) -> Task:
    features = samples.draw_images(8, 49, np.random.default_rng(0))
    return _build_task(op, features[:4], features[4:])


SPEED: Workloads = {
    "prompts": build_prompts,
    "prompts-large": partial(build_prompts, 100, 196),
    "prompts-sharp": partial(build_prompts, eps=0.01),
    "single": build_single,
    "mixing": build_mixing,
    "pairs": build_pairs,
    "colours": build_colours,
    "colours-sharp": partial(build_colours, eps=0.002),
    "loss": build_loss,
}
TRAINING: Workloads = {
    "align-fixed-plan": partial(build_training_step, "fixed_plan"),
    "align-exact": partial(build_training_step, "exact"),
}
# Every operation, small enough for many calls a second on one thread.
OPERATIONS: Workloads = {
    "sinkhorn": partial(build_prompts, 8),
    "align": partial(build_training_step, "exact", 8, 25),
    "distance_ratio_loss": partial(build_loss, 10**5),
    "triplet_loss": build_triplets,
    **{
        op: partial(build_pairwise_cost, op)
        for op in ("cosine_cost", "euclidean_cost", "sqeuclidean_cost")
    },
}
# Shapes and values of eps that take other code paths in the solvers than "sinkhorn" does.
SOLVER_PATHS: Workloads = {
    "sinkhorn-sharp": partial(build_prompts, 1, eps=0.01),
    "sinkhorn-single": build_single,
    "sinkhorn-mixing": partial(build_mixing, 4096),
    "sinkhorn-dense": partial(build_colours, 512),
}
CURVES: dict[str, dict[float, Callable[[], Task]]] = {
    "size": {size: partial(build_colours, size) for size in (16, 64, 256, 1024)},
    "eps": {eps: partial(build_prompts, 4, eps=eps) for eps in (1.0, 0.1, 0.03, 0.01)},
}


def get_tracked_workloads(op: str | None = None) -> Workloads:
    """The workloads that the gate and the history measure for `op`, or for all operations."""
    tracked = OPERATIONS | SOLVER_PATHS
    return {name: tracked[name] for name in tracked if op in (None, name.partition("-")[0])}
