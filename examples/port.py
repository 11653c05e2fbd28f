"""A PyTorch port of Sinkhorn, before and after `sinkspec check` found its fault.

sinkspec check --impl examples/port.py:faulty --op sinkhorn --framework torch
sinkspec check --impl examples/port.py:fixed --op sinkhorn --framework torch
"""

import torch


def scale_to_marginals(log_kernel, a, b):
    """Scales the rows and columns of exp(log_kernel) until they sum to `a` and `b`."""
    log_plan = log_kernel
    for _ in range(10_000):
        log_plan = log_plan.log_softmax(-1) + a.log()[..., :, None]
        log_plan = log_plan.log_softmax(-2) + b.log()[..., None, :]
        error = (log_plan.exp().sum(-1) - a).abs().sum(-1).max()
        if error < 50 * torch.finfo(a.dtype).eps:
            break
    return log_plan.exp()


def faulty(cost, a, b, eps):
    return scale_to_marginals(-cost / (2 * eps), a, b)  # the 2 is left over from a Gaussian kernel


def fixed(cost, a, b, eps):
    return scale_to_marginals(-cost / eps, a, b)
