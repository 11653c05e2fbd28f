import io

import numpy as np
import pytest
import torch

import sinkspec
from sinkspec.backends.torch import layers


def draw_tensors(*shapes, batch=5):
    generator = torch.Generator().manual_seed(batch)
    return tuple(torch.rand(batch, *shape, generator=generator) for shape in shapes)


class Head(torch.nn.Module):
    """Every layer at once, so that one compilation covers them all."""

    def __init__(self):
        super().__init__()
        self.prompts = torch.nn.Parameter(draw_tensors((2, 8), batch=3)[0])
        self.align = layers.Align(torch.nn.Parameter(torch.tensor(0.2)))
        self.sinkhorn = layers.Sinkhorn(0.5)
        self.ratio, self.triplet = layers.DistanceRatioLoss(), layers.TripletLoss("cosine")

    def forward(self, visual):
        distances = self.align(visual, self.prompts).transport_cost
        plan = self.sinkhorn(visual).plan
        triplet = self.triplet(plan[:, 0], plan[:, 1], plan[:, 2])
        return self.ratio(distances[:, 0], distances[:, 1]) + triplet


def compute_value_and_gradients(module, visual):
    visual = visual.clone().requires_grad_()
    loss = module(visual)
    parameters = dict(module.named_parameters())
    names = sorted(parameters, key=lambda name: name.removeprefix("_orig_mod."))
    return loss, *torch.autograd.grad(loss, [visual, *map(parameters.get, names)])


@pytest.mark.parametrize(
    ("layer", "function", "shapes", "options"),
    [
        (layers.DistanceRatioLoss, sinkspec.distance_ratio_loss, [(3,)] * 2, {"reduction": "mean"}),
        (layers.TripletLoss, sinkspec.triplet_loss, [(3,)] * 3, {"distance": "sqeuclidean"}),
        (layers.Sinkhorn, sinkspec.sinkhorn, [(4, 3)], {"eps": 0.05, "sweeps": 2}),
        (layers.Align, sinkspec.align, [(4, 6), (2, 6)], {"eps": 0.03, "tol": 1e-2}),
    ],
)
def test_layer_matches_function(layer, function, shapes, options):
    inputs = draw_tensors(*shapes)
    torch.testing.assert_close(layer(**options)(*inputs), function(*inputs, **options))
    assert all(f"{name}={value!r}" in repr(layer(**options)) for name, value in options.items())


def test_weights_and_a_warm_start_reach_the_solver():
    cost, a, b = draw_tensors((4, 3), (4,), (3,))
    a, b, layer = a.softmax(-1), b.softmax(-1), layers.Sinkhorn(0.05)
    cold = layer(cost, a, b)
    np.testing.assert_allclose(cold.plan.sum(-1), a, atol=1e-4)
    assert (layer(cost, a, b, init=cold).iterations < cold.iterations).all()


def test_layers_compile_with_fullgraph():
    head = Head()
    compiled = torch.compile(head, fullgraph=True)
    (visual,) = draw_tensors((4, 8))
    expected = compute_value_and_gradients(head, visual)
    assert all(gradient.abs().sum() > 0 for gradient in expected)
    torch.testing.assert_close(compute_value_and_gradients(compiled, visual), expected)


def export_and_reload(module, example):
    batch = {0: torch.export.Dim("batch")}
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, example, dynamic_shapes=(batch,)), file)
    file.seek(0)
    return torch.export.load(file).module()


def test_layers_export_with_a_dynamic_batch():
    head = Head()
    loaded = export_and_reload(head, draw_tensors((4, 8)))
    (visual,) = draw_tensors((4, 8), batch=9)
    torch.testing.assert_close(*(compute_value_and_gradients(m, visual) for m in (loaded, head)))


@pytest.mark.parametrize("options", [{}, {"sweeps": 3}])
def test_exported_layer_returns_named_result(options):
    layer = layers.Sinkhorn(0.1, **options)
    loaded, (cost,) = export_and_reload(layer, draw_tensors((4, 3))), draw_tensors((4, 3), batch=70)
    torch.testing.assert_close(loaded(cost).plan, layer(cost).plan)


def test_tensor_and_module_options_belong_to_the_layer():
    assert layers.Sinkhorn(torch.tensor([0.1, 0.2])).double().eps.dtype == torch.float64
    learned = layers.TripletLoss(torch.nn.Bilinear(3, 3, 1))
    learned(*draw_tensors((3,), (3,), (3,))).backward()
    assert dict(learned.named_parameters())["distance.weight"].grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("build", "invalid_value"),
    [
        (lambda: layers.Sinkhorn(0.1, max_iters=3), "max_iters"),
        (lambda: layers.TripletLoss("manhattan"), "manhattan"),
        (lambda: layers.DistanceRatioLoss("average"), "average"),
    ],
)
def test_constructor_rejects_invalid_option(build, invalid_value):
    with pytest.raises(ValueError, match=invalid_value):
        build()
