"""Declares the CPU kernels. Numba is imported only when one is first launched."""

from types import ModuleType

from sinkspec.backends.algorithms.engine import CpuKernel
from sinkspec.backends.algorithms.metric.losses import LOSS_GRADIENTS, LOSS_WITH_GRADIENTS, LOSSES
from sinkspec.backends.algorithms.metric.normalization import NORMALIZATION, NORMALIZATION_GRADIENT
from sinkspec.backends.algorithms.metric.pairwise import DISTANCE_GRADIENTS, DISTANCES
from sinkspec.backends.algorithms.metric.triplets import (
    COSINE_DISTANCES,
    COSINE_GRADIENTS,
    EUCLIDEAN_DISTANCES,
    EUCLIDEAN_GRADIENTS,
)
from sinkspec.backends.algorithms.transport.fixed_sweeps_vjp import SWEEP_GRADIENTS
from sinkspec.backends.algorithms.transport.implicit_vjp import PLAN_GRADIENTS
from sinkspec.backends.algorithms.transport.linear_program import LINEAR_PROGRAM
from sinkspec.backends.algorithms.transport.primitives import SINKHORN

_TRANSPORT_FEATURES = (
    "a",
    "b",
    "eps",
    "init_f",
    "init_g",
    "mass_tol_per_point",
    "weight_gradients",
)


def _import_solve() -> ModuleType:
    from sinkspec.backends.kernels.cpu.transport import launch_solve

    return launch_solve


def _import_plan_gradients() -> ModuleType:
    from sinkspec.backends.kernels.cpu.transport import launch_plan_gradients

    return launch_plan_gradients


def _import_sweep_gradients() -> ModuleType:
    from sinkspec.backends.kernels.cpu.transport import launch_sweep_gradients

    return launch_sweep_gradients


def _import_linear_program() -> ModuleType:
    from sinkspec.backends.kernels.cpu.transport.linear_program import solve

    return solve


def _import_normalization() -> ModuleType:
    from sinkspec.backends.kernels.cpu.metric import normalization

    return normalization


def _import_distances() -> ModuleType:
    from sinkspec.backends.kernels.cpu.metric import distances

    return distances


def _import_distance_gradients() -> ModuleType:
    from sinkspec.backends.kernels.cpu.metric import distance_gradients

    return distance_gradients


def _import_losses() -> ModuleType:
    from sinkspec.backends.kernels.cpu.metric import losses

    return losses


def _import_triplets() -> ModuleType:
    from sinkspec.backends.kernels.cpu.metric import triplets

    return triplets


LINEAR_PROGRAM_KERNEL = CpuKernel(
    LINEAR_PROGRAM, lambda: _import_linear_program().solve_linear_programs, _TRANSPORT_FEATURES
)
KERNELS = [
    LINEAR_PROGRAM_KERNEL,
    CpuKernel(
        SINKHORN,
        lambda: _import_solve().solve_transport,
        _TRANSPORT_FEATURES,
        load_planner=lambda: _import_solve().plan_solve,
    ),
    CpuKernel(
        PLAN_GRADIENTS,
        lambda: _import_plan_gradients().compute_plan_gradients,
        _TRANSPORT_FEATURES,
        requires_zero_copy=True,
    ),
    CpuKernel(
        SWEEP_GRADIENTS,
        lambda: _import_sweep_gradients().compute_sweep_gradients,
        _TRANSPORT_FEATURES,
        requires_zero_copy=True,
    ),
    CpuKernel(NORMALIZATION, lambda: _import_normalization().normalize_vectors),
    CpuKernel(
        NORMALIZATION_GRADIENT,
        lambda: _import_normalization().compute_gradient,
        requires_zero_copy=True,
    ),
    CpuKernel(DISTANCES, lambda: _import_distances().compute_distances),
    CpuKernel(
        DISTANCE_GRADIENTS,
        lambda: _import_distance_gradients().compute_gradients,
        requires_zero_copy=True,
    ),
    CpuKernel(LOSSES, lambda: _import_losses().compute_losses),
    CpuKernel(LOSS_WITH_GRADIENTS, lambda: _import_losses().compute_loss_with_gradients),
    CpuKernel(LOSS_GRADIENTS, lambda: _import_losses().compute_gradients),
    CpuKernel(EUCLIDEAN_DISTANCES, lambda: _import_triplets().compute_euclidean_distances),
    CpuKernel(
        EUCLIDEAN_GRADIENTS,
        lambda: _import_triplets().compute_euclidean_gradients,
        requires_zero_copy=True,
    ),
    CpuKernel(COSINE_DISTANCES, lambda: _import_triplets().compute_cosine_distances),
    CpuKernel(
        COSINE_GRADIENTS,
        lambda: _import_triplets().compute_cosine_gradients,
        requires_zero_copy=True,
    ),
]
