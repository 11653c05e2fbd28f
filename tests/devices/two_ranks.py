"""One of two gloo processes on this machine: `python two_ranks.py RANK RENDEZVOUS_FILE RUNS`.

Prints what happened as JSON. RUNS is a JSON list, each with the fields of a `CaseSelection`.
"""

import json
import os
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from in_process import run_cases

import sinkspec
from sinkspec.backends.torch import collective, distributed
from sinkspec.conformance.execution.executor import Executor

RANK = int(sys.argv[1])


def get_rank_rows(size):
    """Uneven shards: the first rank has a quarter of the rows."""
    cut = max(1, size // 4)
    return slice(cut, size) if RANK else slice(0, cut)


def run_split_sinkhorn(cost, a=None, b=None, *, eps, engine, init=None, **options):
    """Takes and returns whole arrays, so that the conformance cases can check the split solve."""
    xp, row_count = collective.SplitRowOps(None), cost.shape[-2]
    if row_count == 1 or (isinstance(eps, int) and eps == 0):
        raise NotImplementedError("nothing to split")
    rows = get_rank_rows(row_count)

    def average_gradient(x):  # the same values; its gradient is that of the ranks' mean loss
        return (
            collective._AllReduceSum.apply(xp, x) / 2 if getattr(x, "requires_grad", False) else x
        )

    def gather_rows(x, trailing):
        padding = (0, 0) * trailing + (rows.start, row_count - rows.stop)
        return collective._AllReduceSum.apply(xp, torch.nn.functional.pad(x, padding))

    result = distributed.sinkhorn(
        average_gradient(cost)[..., rows, :],
        a if a is None else average_gradient(a)[..., rows],
        average_gradient(b),
        eps=average_gradient(eps),
        init=init and (init[0][..., rows], init[1]),
        **options,
    )
    return result._replace(plan=gather_rows(result.plan, 1), f=gather_rows(result.f, 0))


def run_conformance(runs):
    executor = Executor("torch", "cpu")
    executor.backend = SimpleNamespace(sinkhorn=run_split_sinkhorn)
    selections = (run_cases(executor, op="sinkhorn", engines=("native",), **run) for run in runs)
    return [outcome for cases in selections for _, outcomes in cases for outcome in outcomes]


def draw_tensor(*shape):
    return torch.rand(shape, dtype=torch.float64)


def get_relative_error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


def measure_different_losses(**options):
    """Each rank differentiates another field; together they get the gradient of the sum."""
    cost = draw_tensor(5, 7).requires_grad_()
    whole = sinkspec.sinkhorn(cost, eps=0.2, engine="native", **options)
    (expected,) = torch.autograd.grad(whole.objective + whole.plan[1:].square().sum(), cost)
    part = distributed.sinkhorn(cost[get_rank_rows(5)], eps=0.2, **options)
    (part.plan.square().sum() if RANK else part.objective).backward()
    return get_relative_error(cost.grad[get_rank_rows(5)], expected[get_rank_rows(5)])


def measure_data_parallel():
    """A layer under DistributedDataParallel, each rank with half of the images."""
    images, text, model = draw_tensor(4, 6, 5), draw_tensor(3, 2, 5), torch.nn.Linear(5, 5).double()

    def compute_loss(model, images):
        costs = sinkspec.align(model(images), text, engine="native").transport_cost
        return sinkspec.distance_ratio_loss(costs[:, 0], costs[:, 1], engine="native")

    (expected,) = torch.autograd.grad(compute_loss(model, images), model.weight)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    compute_loss(parallel, images.chunk(2)[RANK]).backward()
    return get_relative_error(model.weight.grad, expected)


def get_error_message(cost=None, **arguments):
    try:
        distributed.sinkhorn(
            draw_tensor(3, 2) if cost is None else cost, **{"eps": 0.1} | arguments
        )
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "accepted"


def collect_error_messages():
    initialize = collective.SplitRowOps.__init__

    def initialize_with_skew(xp, group):
        initialize(xp, group)
        xp.log = lambda x: torch.log(x) * (1 + 0.1 * RANK)

    with mock.patch.object(collective.SplitRowOps, "__init__", initialize_with_skew):
        drift = get_error_message(sweeps=2)
    return {
        "drift": drift,
        "columns": get_error_message(draw_tensor(3, 2 + RANK)),
        "eps": get_error_message(eps=0.1 + RANK),
        "b": get_error_message(b=[[0.5, 0.5], [0.4, 0.6]][RANK]),
        "a": get_error_message(a=[None, [1, 1, 1]][RANK]),
        "requires_grad": get_error_message(draw_tensor(3, 2).requires_grad_(RANK == 1)),
        "no rows": get_error_message(draw_tensor(3 * RANK, 2)),
        "exact": get_error_message(eps=0),
        "negative": get_error_message(a=[1, 1, 1 - 3 * RANK]),
        "mass": get_error_message(a=[1, 1, 1], b=[1, 2]),
    }


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", timedelta(minutes=10), 2, RANK)
    torch.manual_seed(0)
    report = {
        "errors": {
            "different losses": measure_different_losses(),
            "different losses through sweeps": measure_different_losses(sweeps=3),
            "data parallel": measure_data_parallel(),
        },
        "messages": collect_error_messages(),
        "outcomes": run_conformance(json.loads(sys.argv[3])),
    }
    dist.destroy_process_group()
    print("findings:", json.dumps(report))
