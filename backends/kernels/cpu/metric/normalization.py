"""Unit vectors, and the gradient through them."""

from sinkspec.backends.algorithms.fallback import run_fallback
from sinkspec.backends.algorithms.metric.normalization import NORMALIZATION
from sinkspec.backends.algorithms.metric.types import (
    NormalizationGradientInputs,
    UnitVectors,
    Vectors,
)
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.primitive import NoOptions
from sinkspec.backends.kernels.cpu.metric.row_parallel import claim_rows, launch_row_kernel
from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s
from sinkspec.backends.kernels.cpu.runtime.jit import jit_kernel
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.row_blocks import get_row_block
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_vector4s,
    count_lanes,
    horizontal_sum,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import (
    load_rows,
    load_scalars,
    store_rows,
    store_scalars,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import sqrt
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM


@jit_kernel
def _normalize_rows(
    worker: int,
    control: Int64s,
    row_count: int,
    feature_count: int,
    inputs: Vectors,
    outputs: UnitVectors,
) -> None:
    if dispatch_to_openmp():
        return
    item, start, stop = claim_rows(control, worker, row_count, feature_count, NO_ITEM)
    while item >= 0:
        for row in range(start, stop, UNROLL):
            rows = get_row_block(inputs.x, feature_count, row, stop)
            squares = splat(as_vector4s(inputs.x), 0)
            for column in range(0, feature_count, count_lanes(inputs.x)):
                entries = load_rows(rows, column)
                squares += entries * entries
            inverse_norm = 1 / sqrt(horizontal_sum(squares))
            store_scalars(get_row_block(outputs.inverse_norm, 1, row, stop), 0, inverse_norm)
            units = get_row_block(outputs.unit, feature_count, row, stop)
            for column in range(0, feature_count, count_lanes(inputs.x)):
                store_rows(units, column, load_rows(rows, column) * inverse_norm)
        item, start, stop = claim_rows(control, worker, row_count, feature_count, item)


def normalize_vectors(outputs: UnitVectors, inputs: Vectors, options: NoOptions) -> None:
    launch_row_kernel(_normalize_rows, inputs, outputs)
    # The kernel squares without scaling, which can overflow or underflow.
    inverse_norm = outputs.inverse_norm[..., 0]
    mask, reason = ~((inverse_norm > 1e-15) & (inverse_norm < 1e15)), "vectors of extreme norm"
    run_fallback(NUMPY_OPS, mask, NORMALIZATION.run_native, inputs, outputs, options, reason)


@jit_kernel
def _pull_back_rows(
    worker: int,
    control: Int64s,
    row_count: int,
    feature_count: int,
    inputs: NormalizationGradientInputs,
    gradients: Vectors,
) -> None:
    if dispatch_to_openmp():
        return
    item, start, stop = claim_rows(control, worker, row_count, feature_count, NO_ITEM)
    while item >= 0:
        for row in range(start, stop, UNROLL):
            units = get_row_block(inputs.unit, feature_count, row, stop)
            bars = get_row_block(inputs.unit_bar, feature_count, row, stop)
            radial = splat(as_vector4s(inputs.unit), 0)
            for column in range(0, feature_count, count_lanes(inputs.unit)):
                radial += load_rows(units, column) * load_rows(bars, column)
            radial = horizontal_sum(radial)
            inverse_norm = load_scalars(get_row_block(inputs.inverse_norm, 1, row, stop), 0)
            x_bars = get_row_block(gradients.x, feature_count, row, stop)
            for column in range(0, feature_count, count_lanes(inputs.unit)):
                tangential = load_rows(bars, column) - radial * load_rows(units, column)
                store_rows(x_bars, column, tangential * inverse_norm)
        item, start, stop = claim_rows(control, worker, row_count, feature_count, item)


def compute_gradient(
    gradients: Vectors, inputs: NormalizationGradientInputs, options: NoOptions
) -> None:
    launch_row_kernel(_pull_back_rows, inputs, gradients)
