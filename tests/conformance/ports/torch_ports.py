"""Ports in PyTorch: correct ones first, then ones with a single defect each."""

import torch
from torch.nn import functional


def solve_unrolled(cost, a, b, eps):
    """Batches only, differentiated through the loop."""
    kernel, v = torch.exp(-cost / eps), torch.ones_like(b)
    tol = 5e-5 if cost.dtype == torch.float32 else 5e-10
    for _ in range(3000):
        u = a / torch.bmm(kernel, v.unsqueeze(2)).squeeze(2)
        v = b / torch.bmm(kernel.transpose(1, 2), u.unsqueeze(2)).squeeze(2)
        plan = u.unsqueeze(2) * kernel * v.unsqueeze(1)
        if (plan.sum(2) - a).abs().sum(1).max() < tol:
            break
    return plan, (plan * cost).sum((1, 2))


def compute_loss(x, y):
    return -functional.logsigmoid(y - x).sum() / x.shape[0]


def detach_plan(cost, a, b, eps):
    return solve_unrolled(cost.detach(), a, b, eps)[0]


def detach_plan_in_value(cost, a, b, eps):
    plan = solve_unrolled(cost, a, b, eps)[0]
    return plan, (plan.detach() * cost).sum((1, 2))


def round_to_bfloat16(cost, a, b, eps):
    return solve_unrolled(cost, a, b, eps)[0].bfloat16()


class _LossIgnoringCotangent(torch.autograd.Function):
    @staticmethod
    def forward(context, x, y):
        context.slope = torch.sigmoid(x - y) / len(x)
        return compute_loss(x, y)

    @staticmethod
    def backward(context, cotangent):
        return context.slope, -context.slope


def ignore_cotangent(x, y):
    return _LossIgnoringCotangent.apply(x, y)


def compute_thresholded_softplus(x, y):
    return functional.softplus(x - y).sum() / len(x)


def disable_grad_mode(x, y):
    torch.set_grad_enabled(x.ndim == 1)
    return compute_loss(x, y)
