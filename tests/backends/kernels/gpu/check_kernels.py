"""Runs conformance cases on the Triton kernels under the interpreter, and records the fallbacks.

A kernel that rejected every problem would conform too, with the native engine's results.
Usage: `TRITON_INTERPRET=1 python check_kernels.py RUNS`, where RUNS is a JSON object with the
arguments of `run_cases` for each name.
"""

import json
import sys

import triton.language as tl
from triton.runtime import interpreter

from sinkspec.backends.algorithms.transport.constants import get_max_sweep_count
from sinkspec.backends.algorithms.transport.solve import finish_kernel_solve
from sinkspec.backends.kernels.gpu import losses, transport
from sinkspec.backends.kernels.gpu.runtime import launch_kernel
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.tester import ImplementationTester

DEFAULT_GPU = transport.DEVICE_PROPERTIES
events = set()


def patch_language_once():
    """The interpreter repeats this for every call of a JIT function, which is most of its time."""
    for function in (losses.loss_forward_kernel, tl.sum):
        scope = interpreter._patch_lang(function.fn)
    scope.restore = lambda: None
    interpreter._patch_lang = lambda function: scope


def record_launch(runtime, like, kernel, *arguments, **constants):
    events.add(kernel.fn.__module__.rpartition(".")[2])
    if kernel is losses.loss_backward_kernel:
        events.add("gradients")
    launch_kernel(runtime, like, kernel, *arguments, **constants)


def record_fallback(xp, result, *arguments):
    events.add("rejected" if result.residual.isnan().any() else "unconverged")
    finish_kernel_solve(xp, result, *arguments)


def run_cases(gpu=DEFAULT_GPU, max_sweeps=10**6, engine="fused", excluded=(), **selected):
    """`selected` has fields of a `CaseSelection`, and `excluded` has prefixes of case labels."""
    transport.DEVICE_PROPERTIES = transport.DeviceProperties(*gpu)
    transport.get_max_sweep_count = lambda *sizes: min(max_sweeps, get_max_sweep_count(*sizes))
    executor, cases = Executor("torch"), {}
    executor.driver.engines = (engine,)
    tester = ImplementationTester("torch", executor)
    selection = CaseSelection(modes=("eager",), **selected)
    for case in selection.select_cases():
        if not case.label.startswith(tuple(excluded)):
            tests = [
                (test.outcome, f"{test.format_label()}: {test.reason}")
                for test in tester.run_case(case, selection)
            ]
            cases[case.name] = {"events": sorted(events), "tests": tests}
            events.clear()
    return cases


if __name__ == "__main__":
    patch_language_once()
    transport.launch_kernel = losses.launch_kernel = record_launch
    transport.finish_kernel_solve = record_fallback
    runs = json.loads(sys.argv[1])
    print(json.dumps({name: run_cases(**arguments) for name, arguments in runs.items()}))
