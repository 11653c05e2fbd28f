"""A workspace's buffers are aligned, disjoint, and within the planned size."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Layout, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import jit_kernel
from sinkspec.backends.kernels.cpu.runtime.thread_pool import _cast_to_address
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace


class InnerBuffers(NamedTuple):
    indices: Int64s
    vectors: VectorSpan


class Workspace(NamedTuple):
    scalars: Floats
    row_count: int
    inner: InnerBuffers


@jit_kernel
def write_addresses(memory: Floats, layout: Layout[Workspace], thread_index: int, output: Int64s):
    workspace = partition_workspace(memory, layout, thread_index)
    output[0] = _cast_to_address(workspace.scalars)
    output[1] = _cast_to_address(workspace.inner.indices)
    output[2] = _cast_to_address(workspace.inner.vectors)
    return workspace.row_count


@pytest.mark.parametrize("itemsize", [4, 8])
def test_buffers_are_aligned_and_disjoint(itemsize):
    layout = plan_workspace(Workspace(17, 123, InnerBuffers(9, 3)), itemsize)
    memory = np.empty(2 * layout.thread_stride + 1, f"f{itemsize}")[1:]  # misaligned
    addresses = np.zeros((2, 3), np.int64)
    for thread_index, output in enumerate(addresses):
        assert write_addresses(itemsize)(memory, layout, thread_index, output) == 123
    assert not (addresses % VECTOR_BYTES).any()
    stops = addresses + np.array([17 * itemsize, 9 * 8, 3 * VECTOR_BYTES])
    bounds = np.stack([addresses, stops], -1).ravel() - memory.ctypes.data
    assert all(low <= high for low, high in pairwise([0, *bounds, memory.nbytes]))
