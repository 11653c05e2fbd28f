"""Programs that another version exported either run correctly or fail with a clear error."""

from pathlib import Path

import pytest
import torch

import sinkspec
from sinkspec.backends.torch import layers

DATA_DIRECTORY = Path(__file__).with_name("data")


def compute_weighted_loss(x, y):
    cost = sinkspec.sqeuclidean_cost(x, y) + sinkspec.euclidean_cost(x, y)
    result = sinkspec.sinkhorn(cost, torch.ones_like(x[..., 0]), eps=0.5, tol=1e-12)
    return result.transport_cost.sum() + sinkspec.triplet_loss(x, y, -y)


def compute_every_operation(x, y):
    cost, total = sinkspec.cosine_cost(x, y), 0
    for options in (
        {"eps": 0},
        {"eps": 0.3, "sweeps": 2},
        {"eps": 0.3, "tol": 1e-12, "engine": "native"},
        {"eps": 0.3, "tol": 1e-12, "grad": "fixed_plan"},
        {"eps": 0.2 + x[:, 0, 0], "tol": 1e-12, "init": (x[..., 0], y[..., 0])},
    ):
        total = total + sinkspec.sinkhorn(cost, **options).transport_cost.sum()
    losses = sinkspec.triplet_loss(x, y, -y, distance="cosine", reduction="none")
    return total + losses.sum() + sinkspec.align(x, y, tol=1e-12).objective.sum()


def draw_features():
    generator = torch.Generator().manual_seed(0)
    return torch.rand(2, 4, 3, dtype=torch.float64, generator=generator).requires_grad_()


@pytest.mark.parametrize(
    ("file_name", "function"),
    [("program", compute_weighted_loss), ("every_operation", compute_every_operation)],
)
def test_program_exported_by_version_0_2_0(file_name, function):
    program = torch.export.load(DATA_DIRECTORY / f"{file_name}_version_0_2_0.pt2").module()
    x = draw_features()
    actual, expected = (call(x, x.detach().cos()) for call in (program, function))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*[torch.autograd.grad(y, x) for y in (actual, expected)])


@pytest.mark.parametrize(
    ("position", "edit_argument", "message"),
    [
        (0, lambda name: "unbalanced", "the primitive 'unbalanced'"),
        (1, lambda options: [*options, 0.5], r"options of 'sinkhorn' with the values \[0.5\]"),
        (3, lambda count: count + 1, "7 inputs of 'sinkhorn'"),
    ],
    ids=["primitive", "option", "input"],
)
def test_program_from_newer_version_is_rejected(position, edit_argument, message):
    cost = draw_features().detach()
    module = torch.export.export(layers.Sinkhorn(0.1), (cost,)).module()
    (node,) = [node for node in module.graph.nodes if "sinkspec" in str(node.target)]
    node.update_arg(position, edit_argument(node.args[position]))
    module.recompile()
    with pytest.raises(NotImplementedError, match=f"{message}.*upgrade sinkspec"):
        module(cost)
