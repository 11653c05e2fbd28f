"""Routines in the styles of published code, in PyTorch."""

import torch


def _normalize(logits, count):
    for _ in range(count):
        logits = logits.log_softmax(-2).log_softmax(-1)
    return logits.exp()


class Mixer(torch.nn.Module):
    def __init__(self, temperature, steps=4):
        super().__init__()
        self.temperature, self.steps = temperature, steps

    def forward(self, scores):
        scores /= self.temperature
        return _normalize(scores, self.steps)


class Assigner(torch.nn.Module):
    @torch.no_grad()
    def forward(self, scores):
        return _normalize(scores / 0.05, 3)


assigner = Assigner()


def hold_plan_fixed(cost, eps):
    plan = _normalize(-cost.detach() / eps, 5) / cost.shape[-2]
    return plan, (plan * cost).sum((-2, -1))
