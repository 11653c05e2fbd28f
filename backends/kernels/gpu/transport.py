"""Selects a transport kernel and its tile, and runs the fallback for the problems it leaves."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.constants import (
    DENOMINATOR_FLOOR,
    get_max_sweep_count,
    get_stopping_tolerance,
)
from sinkspec.backends.algorithms.transport.primitives import SINKHORN
from sinkspec.backends.algorithms.transport.problem import centre_initial_potentials
from sinkspec.backends.algorithms.transport.solve import finish_kernel_solve, solve_natively
from sinkspec.backends.algorithms.transport.types import SolveOptions, TransportInputs
from sinkspec.backends.kernels.gpu import IS_INTERPRETED, on_chip, tiled
from sinkspec.backends.kernels.gpu.runtime import launch_kernel
from sinkspec.backends.kernels.gpu.tiles import Problems, Results, Settings
from sinkspec.backends.kernels.integers import ceil_divide, next_power_of_2
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.rules import MACHINE_EPSILON

_COST_BYTES_PER_LANE = 64
# A running sum in the cost's dtype has at most this many terms.
_MAX_SUM_LENGTH = 256
_CONVERGENCE_CHECK_INTERVAL = 8


class DeviceProperties(NamedTuple):
    warp_size: int
    max_warps: int
    """In a program."""
    target_programs: int
    """How many programs occupy the whole device."""

    @property
    def max_tile_bytes(self) -> int:
        """The size of the cost that a program can hold in registers. A tile has whole rows."""
        return self.max_warps * self.warp_size * _COST_BYTES_PER_LANE


# The interpreter's time depends on the number of programs, and hardly on their size.
DEVICE_PROPERTIES = (
    DeviceProperties(warp_size=512, max_warps=16, target_programs=2)
    if IS_INTERPRETED
    else DeviceProperties(warp_size=32, max_warps=16, target_programs=256)
)


def solve_transport(xp: Any, inputs: TransportInputs, options: SolveOptions) -> SinkhornResult[Any]:
    cost, dtype, runtime = inputs.cost, xp.get_dtype(inputs.cost), xp.gpu_runtime
    (n_rows, n_cols), is_fixed = cost.shape[-2:], options.sweeps is not None
    # The result of a fixed number of sweeps depends on which side is scaled first.
    is_transposed = n_rows < n_cols and not is_fixed
    max_tile_size = DEVICE_PROPERTIES.max_tile_bytes // cost.itemsize
    row_length = n_rows if is_transposed else n_cols
    # A captured graph cannot read the statuses, and so cannot run the fallback.
    if runtime.is_capturing(cost) or 0 in cost.shape or row_length > max_tile_size:
        return solve_natively(xp, inputs, options)

    specs = SINKHORN.get_output_specs(inputs, dtype, options)
    result = SinkhornResult(*[runtime.allocate_array(cost, x.shape, x.dtype) for x in specs])
    problems, results = _build_problems(xp, inputs, options, is_transposed), Results(*result)
    if is_transposed:
        results = results._replace(f_ptr=result.g, g_ptr=result.f)
    max_iterations = options.sweeps or get_max_sweep_count(problems.n_cols, options.max_iter)
    fits_on_chip = next_power_of_2(n_rows) * next_power_of_2(n_cols) <= max_tile_size
    (_solve_on_chip if fits_on_chip else _solve_tiled)(
        xp, problems, results, max_iterations, is_fixed
    )
    if (result.residual != result.residual if is_fixed else result.status).any():
        finish_kernel_solve(xp, result, inputs, options, max_iterations)
    return result


@lru_cache(maxsize=256)
def _upload_settings(
    xp: Ops, options: SolveOptions, n_points: int, dtype: str, device: Any
) -> tuple[Array, Array]:
    """`Settings` and the scalar `eps`, on the device."""
    settings = Settings(
        stopping_tolerance=get_stopping_tolerance(options.tol, dtype),
        tol=options.tol,
        mass_tol=options.get_mass_tol(n_points),
        denominator_floor=DENOMINATOR_FLOOR[dtype],
        machine_epsilon=MACHINE_EPSILON[dtype],
    )
    values = xp.asarray([*settings, options.eps or 0.0], dtype, device)
    return values, values[-1]


def _get_strided_values(xp: Any, x: Array | None, size: int) -> tuple[Array | None, int]:
    """Contiguous values and the stride between problems, which is 0 if they share them."""
    if x is None:
        return None, 0
    x = xp.reshape(x, (-1, size))
    if xp.gpu_runtime.get_strides(x)[0] == 0:
        return xp.make_contiguous(x[0]), 0
    return xp.make_contiguous(x), size


def _build_problems(
    xp: Any, inputs: TransportInputs, options: SolveOptions, is_transposed: bool
) -> Problems:
    cost = inputs.cost
    if is_transposed:
        (n_cols, n_rows), a, b, init_g = cost.shape[-2:], inputs.b, inputs.a, inputs.init_f
    else:
        (n_rows, n_cols), a, b, init_g = cost.shape[-2:], inputs.a, inputs.b, inputs.init_g
    if init_g is not None:
        init_g = xp.make_contiguous(centre_initial_potentials(xp, init_g, b, -1))
    settings, scalar_eps = _upload_settings(
        xp, options, n_rows + n_cols, xp.get_dtype(cost), xp.get_device(cost)
    )
    eps, eps_stride = _get_strided_values(xp, inputs.eps, 1)
    a, a_stride = _get_strided_values(xp, a, n_rows)
    b, b_stride = _get_strided_values(xp, b, n_cols)
    return Problems(
        cost_ptr=xp.make_contiguous(cost),
        a_ptr=a,
        b_ptr=b,
        eps_ptr=scalar_eps if eps is None else eps,
        init_g_ptr=init_g,
        settings_ptr=settings,
        n_problems=math.prod(cost.shape) // (n_rows * n_cols),
        n_rows=n_rows,
        n_cols=n_cols,
        row_stride=1 if is_transposed else n_cols,
        col_stride=n_rows if is_transposed else 1,
        a_stride=a_stride,
        b_stride=b_stride,
        eps_stride=eps_stride,
        is_transposed=int(is_transposed),
    )


def _solve_on_chip(
    xp: Any, problems: Problems, results: Results, max_iterations: int, is_fixed: bool
) -> None:
    block_rows, block_cols = next_power_of_2(problems.n_rows), next_power_of_2(problems.n_cols)
    tile_size, warp_size = block_rows * block_cols, DEVICE_PROPERTIES.warp_size
    warp_capacity = warp_size * _COST_BYTES_PER_LANE // problems.cost_ptr.itemsize
    # Small problems share a warp. A lane with the potentials of more than four would spill.
    block_problems = min(warp_capacity // tile_size, 4 * max(1, warp_size // tile_size))
    block_problems = max(1, min(block_problems, next_power_of_2(problems.n_problems)))
    launch_kernel(
        xp.gpu_runtime,
        problems.cost_ptr,
        on_chip.solve_on_chip_kernel,
        ceil_divide(problems.n_problems, block_problems),
        problems,
        results,
        max_iterations,
        FIXED_ITERATIONS=is_fixed,
        BLOCK_PROBLEMS=block_problems,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
        num_warps=max(1, tile_size // warp_capacity),
    )


def _solve_tiled(
    xp: Any, problems: Problems, results: Results, max_iterations: int, is_fixed: bool
) -> None:
    cost, n_problems, runtime = problems.cost_ptr, problems.n_problems, xp.gpu_runtime
    block_cols = next_power_of_2(problems.n_cols)
    # Half a tile, since the column sums need as many registers as the cost.
    block_rows = max(1, DEVICE_PROPERTIES.max_tile_bytes // (2 * block_cols * cost.itemsize))
    n_tiles = ceil_divide(problems.n_rows, block_rows)
    tiles_per_program = ceil_divide(n_tiles * n_problems, DEVICE_PROPERTIES.target_programs)
    n_chunk_rows = block_rows * min(tiles_per_program, n_tiles, _MAX_SUM_LENGTH)
    workspace = tiled.allocate_workspace(
        runtime, problems, xp.get_dtype(cost), n_chunk_rows, block_cols
    )
    constants = {
        "BLOCK_ROWS": block_rows,
        "BLOCK_COLS": block_cols,
        "num_warps": DEVICE_PROPERTIES.max_warps,
    }

    def launch_tiled(kernel: Any, n_programs: int, *arguments: Any) -> None:
        launch_kernel(
            runtime, cost, kernel, n_programs, problems, workspace, *arguments, **constants
        )

    n_chunks = n_problems * workspace.n_chunks
    launch_tiled(tiled.initialize_state_kernel, n_problems)
    for sweep in range(1, max_iterations + 1):
        launch_tiled(tiled.scale_chunk_kernel, n_chunks, None, is_fixed)
        launch_tiled(tiled.update_state_kernel, n_problems, max_iterations, is_fixed)
        should_check = not is_fixed and sweep % _CONVERGENCE_CHECK_INTERVAL == 0
        if should_check and not workspace.is_active_ptr.any():
            break
    launch_tiled(tiled.scale_chunk_kernel, n_chunks, results.plan_ptr, is_fixed)
    launch_tiled(tiled.store_results_kernel, n_problems, results, is_fixed)
