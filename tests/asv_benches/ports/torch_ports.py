"""Differentiable ports for the timing commands."""

import torch


def iterate_in_log_domain(logits, log_a, log_b, count):
    g = torch.zeros_like(log_b)
    for _ in range(count):
        f = log_a - (logits + g.unsqueeze(1)).logsumexp(2)
        g = log_b - (logits + f.unsqueeze(2)).logsumexp(1)
    return logits + f.unsqueeze(2) + g.unsqueeze(1)


def detach_scalings(logits, log_a, log_b, count):
    return logits + (iterate_in_log_domain(logits, log_a, log_b, count) - logits).detach()


def solve_single(cost, a, b, eps):
    assert cost.ndim == 2
    return iterate_in_log_domain(-cost[None] / eps, a[None].log(), b[None].log(), 40)[0].exp()


class PointDistance(torch.nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x, y):
        cost = (x[:, :, None] - y[:, None]).square().sum(3)
        log_a, log_b = (torch.zeros_like(points[:, :, 0]).log_softmax(1) for points in (x, y))
        plan = iterate_in_log_domain(-cost / self.eps, log_a, log_b, 4).exp()
        return (plan * cost).sum((1, 2)), cost


def sum_triplet_losses(anchor, positive, negative):
    gap = (anchor - positive).norm(dim=1) - (anchor - negative).norm(dim=1)
    return torch.nn.functional.softplus(gap).sum()
