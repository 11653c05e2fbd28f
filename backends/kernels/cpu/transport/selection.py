"""Selects a transport kernel for a shape. This module does not import Numba.

Without `keep_orientation`, a kernel may transpose a problem to make its columns the short side.
"""

import math

from sinkspec.spec.rules import Shape

# The rounding error of a float32 sum of more terms would be a large part of the tolerance.
_MAX_SUM_LENGTH = 4096
_MAX_BATCH_SIMD_COLUMNS = 32
MAX_UNTRANSPOSED_PANEL_COLUMNS = 24


def get_matrix_shape(shape: Shape, is_transposed: bool) -> tuple[int, int]:
    """The row count and the column count that a kernel sees."""
    return (shape[-1], shape[-2]) if is_transposed else (shape[-2], shape[-1])


def should_transpose(shape: Shape, keep_orientation: bool = False) -> bool:
    return shape[-2] < shape[-1] and not keep_orientation


def _get_oriented_shape(shape: Shape, keep_orientation: bool) -> tuple[int, int]:
    return get_matrix_shape(shape, should_transpose(shape, keep_orientation))


def fits_batch_simd(shape: Shape, keep_orientation: bool = False) -> bool:
    """Whether a batch of costs can be solved with one problem in each SIMD lane."""
    row_count, column_count = _get_oriented_shape(shape, keep_orientation)
    return row_count <= _MAX_SUM_LENGTH and column_count <= _MAX_BATCH_SIMD_COLUMNS


def prefers_batch_simd(shape: Shape, keep_orientation: bool = False) -> bool:
    """Whether that is also the fastest kernel."""
    row_count, column_count = _get_oriented_shape(shape, keep_orientation)
    batch_size, entry_count = math.prod(shape[:-2]), row_count * column_count
    if not fits_batch_simd(shape, keep_orientation):
        return False
    if batch_size < 4:  # most lanes would be unused, which is acceptable only for a small problem
        return entry_count <= 200
    return column_count <= 4 or entry_count <= 512 * min(batch_size, 8)


def gradient_prefers_batch_simd(shape: Shape, keep_orientation: bool = False) -> bool:
    """No gradient kernel uses row panels, so more of the narrow problems prefer SIMD lanes."""
    _, column_count = _get_oriented_shape(shape, keep_orientation)
    if column_count <= 8 and math.prod(shape[:-2]) >= 8:
        return fits_batch_simd(shape, keep_orientation)
    return prefers_batch_simd(shape, keep_orientation)


def prefers_row_panels(shape: Shape, keep_orientation: bool = False) -> bool:
    """Whether a row-blocked solve is faster with one row in each SIMD lane."""
    row_count, column_count = _get_oriented_shape(shape, keep_orientation)
    if column_count <= MAX_UNTRANSPOSED_PANEL_COLUMNS:
        return row_count >= 4 * column_count
    is_long = row_count >= min(100 * column_count, 8 * _MAX_SUM_LENGTH)
    return is_long and should_transpose(shape, keep_orientation)
