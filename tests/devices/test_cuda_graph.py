"""The one test that needs a GPU."""

import pytest
import torch

import sinkspec


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a CUDA graph needs a GPU")
@pytest.mark.parametrize("engine", ["native", "fused"])
def test_sweeps_replay_on_new_costs(engine):
    cost, graph = torch.rand(8, 49, 4, device="cuda"), torch.cuda.CUDAGraph()
    sinkspec.sinkhorn(cost, eps=0.1, sweeps=5, engine=engine)  # warms up
    with torch.cuda.graph(graph):
        plan = sinkspec.sinkhorn(cost, eps=0.1, sweeps=5, engine=engine).plan
    cost.uniform_()
    graph.replay()
    torch.testing.assert_close(plan, sinkspec.sinkhorn(cost, eps=0.1, sweeps=5).plan)
