"""Compiles the kernels of real calls for some architectures (`python compile_kernels.py 80 90`).

A fake driver only names the target, so Triton specialises each kernel on the arguments that it
would be launched with. Prints each kernel's name and size as JSON.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from sinkspec.backends.algorithms.metric.types import DistancePairs, LossGradientInputs, LossOptions
from sinkspec.backends.algorithms.transport.primitives import broadcast_inputs
from sinkspec.backends.algorithms.validation import validate_transport_call
from sinkspec.backends.kernels.gpu import losses, transport
from sinkspec.backends.kernels.gpu.runtime import COMPILER_OPTIONS
from sinkspec.backends.torch import OPS

compiled_kernels = {}


class FakeDriver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton caches a target for each device

    def get_current_stream(self, device):
        return 0


def compile_kernel(runtime, like, kernel, n_programs, *arguments, **constants):
    binary = kernel.warmup(*arguments, grid=(n_programs,), **constants, **COMPILER_OPTIONS)
    compiled_kernels[binary.hash] = {
        "name": binary.name,
        "target": binary.asm["ptx"].partition(".target ")[2].split()[0],
        "binary_bytes": len(binary.asm["cubin"]),
        "shared_bytes": binary.metadata.shared,
    }


def solve_transport(cost, **arguments):
    defaults = dict.fromkeys(["a", "b", "tol", "max_iter", "sweeps", "init"])
    defaults |= {"eps": 0.1, "grad": "exact", "engine": "fused"}
    call = validate_transport_call(OPS, "sinkhorn", {"cost": cost}, **defaults | arguments)
    transport.solve_transport(OPS, broadcast_inputs(OPS, call.inputs), call.options)


def solve_with_optional_inputs(*shape, is_warm_start=False, **options):
    cost = torch.ones(shape, dtype=torch.float64)
    a, b, eps = cost[..., 0], cost[..., 0, :], cost[..., 0, 0]
    solve_transport(cost, a=a, b=b, eps=eps, init=(a, b) if is_warm_start else None, **options)


def call_every_kernel():
    solve_transport(torch.ones(3200, 49, 4))
    solve_with_optional_inputs(1, 1, sweeps=1)  # Triton makes each 1 a constant
    solve_with_optional_inputs(2, 100, 196, is_warm_start=True)
    solve_transport(torch.ones(2048, 2048), sweeps=2)
    for is_summed, x in [(False, torch.ones(1000)), (True, torch.ones(1, dtype=torch.float64))]:
        options = LossOptions(is_summed, scale=1.0)
        losses.compute_losses(OPS, DistancePairs(x, x), options)
        losses.compute_gradients(OPS, LossGradientInputs(x, x, x[0] if is_summed else x), options)


if __name__ == "__main__":
    transport.launch_kernel = losses.launch_kernel = compile_kernel
    transport.finish_kernel_solve = lambda *_: None  # the results are uninitialized
    for architecture in sys.argv[1:]:
        triton.runtime.driver.set_active(FakeDriver(int(architecture)))
        call_every_kernel()
    print(json.dumps(list(compiled_kernels.values())))
