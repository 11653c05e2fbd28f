"""Each framework's own transformations, beyond those that the conformance harness runs."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import func

import sinkspec
from sinkspec.backends.numpy import sinkhorn_vjp
from sinkspec.conformance import samples
from sinkspec.dispatch import Dispatcher

COST, DIRECTION = np.random.default_rng(0).random((2, 3, 7, 5))
OPTIONS = {"eps": 0.2, "tol": 1e-13}


def compute_expected_gradient(cost):
    return sinkhorn_vjp(cost, **OPTIONS)[1](transport_cost=1.0).cost


def compute_expected_hvp():
    return (
        compute_expected_gradient(COST + 1e-5 * DIRECTION)
        - compute_expected_gradient(COST - 1e-5 * DIRECTION)
    ) / 2e-5


def compute_cost(cost, **options):
    return sinkspec.sinkhorn(cost, **OPTIONS, **options).transport_cost


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("engine", ["fused", "native"])
def test_torch_func(engine):
    cost, direction = torch.tensor(COST), torch.tensor(DIRECTION)

    def compute_total(cost):
        return compute_cost(cost, engine=engine).sum()

    def compute_slope(cost):
        return func.jvp(compute_total, (cost,), (direction,))[1]

    assert_close(
        func.vmap(func.grad(compute_total), in_dims=1)(cost.movedim(0, 1)),
        compute_expected_gradient(COST),
    )
    assert_close(func.jacfwd(compute_total)(cost), compute_expected_gradient(COST))
    assert_close(func.grad(compute_slope)(cost), compute_expected_hvp())
    assert_close(
        func.jvp(compute_slope, (cost,), (direction,))[1],
        (compute_expected_hvp() * DIRECTION).sum(),
    )
    compiled = torch.compile(compute_slope, fullgraph=True, backend="aot_eager")
    assert_close(compiled(cost), (compute_expected_gradient(COST) * DIRECTION).sum())


def test_torch_vmap_over_the_fused_losses_and_costs():
    x, y, z = torch.tensor(np.random.default_rng(0).random((3, 4, 5, 6)))

    def compute_loss(x, engine):
        return (
            sinkspec.triplet_loss(x, y[0], z[0], engine=engine)
            + sinkspec.euclidean_cost(x, y[0], engine=engine).sum()
        )

    expected = torch.stack([func.grad(compute_loss)(part, "native") for part in x])
    assert_close(func.vmap(func.grad(compute_loss), in_dims=(0, None))(x, "fused"), expected)


def test_torch_gradcheck_in_every_argument():
    rng = np.random.default_rng(0)
    arrays = (COST[0, :3, :4], rng.dirichlet(np.ones(3)), rng.dirichlet(np.ones(4)), 0.3)
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]

    def compute_fields(cost, a, b, eps):
        result = sinkspec.sinkhorn(cost, a, b, eps=eps, tol=1e-14)
        return result.plan, result.transport_cost, result.objective, result.f, result.g

    assert torch.autograd.gradcheck(
        compute_fields, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(compute_fields, inputs, fast_mode=True)


def test_torch_exported_program_gradient():
    class Head(torch.nn.Module):
        def forward(self, cost):
            return compute_cost(cost).sum()

    cost = torch.tensor(COST, requires_grad=True)
    torch.export.export(Head(), (cost,)).module()(cost).backward()
    assert_close(cost.grad, compute_expected_gradient(COST))


def test_native_sweeps_trace_to_plain_torch_operations():
    class Head(torch.nn.Module):
        def forward(self, cost):
            return compute_cost(cost, a=cost[..., 0], sweeps=2, engine="native")

    cost, batch = torch.tensor(COST), {0: torch.export.Dim("batch")}
    program = torch.export.export(Head(), (cost,), dynamic_shapes=(batch,))
    assert not [node for node in program.graph.nodes if "sinkspec" in str(node.target)]
    for traced in (program.module(), torch.compile(Head(), fullgraph=True, backend="aot_eager")):
        assert_close(traced(cost[:2]), Head()(cost[:2]))


def test_torch_func_grad_raises_for_invalid_weights():
    with pytest.raises(ValueError, match="equal total mass"):
        func.grad(lambda cost: compute_cost(cost, a=np.ones(7), b=np.ones(5)).sum())(
            torch.tensor(COST)
        )


def test_align_matches_plot_logits_and_gradients():
    rng = np.random.default_rng(0)
    features = samples.draw_images(4, 49, rng), samples.draw_prompts(6, 4, rng)
    visual, text = (torch.tensor(3 * x, requires_grad=True) for x in features)
    unit = torch.nn.functional.normalize
    similarity = torch.einsum("bmd,cnd->bcmn", unit(visual, dim=-1), unit(text, dim=-1))
    with torch.no_grad():
        kernel, v = torch.exp((similarity - 1) / 0.1), torch.ones(4, 6, 4, 1, dtype=torch.float64)
        for _ in range(3):
            u = 1 / 49 / (kernel @ v)
            v = 1 / 4 / (kernel.mT @ u)
    expected = 100 * (u * kernel * v.mT * similarity).sum((-2, -1))

    def compute_gradients(logits):
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(4))
        return torch.autograd.grad(loss, (visual, text), retain_graph=True)

    for engine in ("fused", "native"):
        result = sinkspec.align(visual, text, sweeps=3, grad="fixed_plan", engine=engine)
        logits = 100 * (1 - result.transport_cost)
        assert_close(logits.detach(), expected.detach())
        for actual, expected_gradient in zip(
            compute_gradients(logits), compute_gradients(expected), strict=True
        ):
            assert_close(actual, expected_gradient)


def test_jax_vmap_and_forward_over_forward():
    def compute_slope(cost):
        return jax.jvp(lambda cost: compute_cost(cost).sum(), (cost,), (DIRECTION,))[1]

    with jax.enable_x64():
        cost = jnp.asarray(COST)
        assert_close(
            jax.jit(jax.vmap(jax.grad(compute_cost), 1))(cost.swapaxes(0, 1)),
            compute_expected_gradient(COST),
        )
        assert_close(
            jax.jvp(compute_slope, (cost,), (DIRECTION,))[1],
            (compute_expected_hvp() * DIRECTION).sum(),
        )


def sum_with_scan(function, cost):
    return jax.lax.scan(lambda total, one: (total + function(one), None), 0.0, cost)[0]


def sum_with_vmap(function, cost):
    return jax.vmap(function)(cost).sum()


def sum_with_checkpoint(function, cost):
    return jax.checkpoint(function)(cost).sum()


@pytest.mark.parametrize("transform", [sum_with_scan, sum_with_vmap, sum_with_checkpoint])
def test_jax_differentiates_through_its_transformations(transform):
    with jax.enable_x64():
        assert_close(
            jax.grad(partial(transform, compute_cost))(jnp.asarray(COST)),
            compute_expected_gradient(COST),
        )


def test_jax_differentiates_a_wide_problem_through_conjugate_gradients():
    cost = np.random.default_rng(0).random((130, 140))
    with jax.enable_x64():
        assert_close(jax.grad(compute_cost)(jnp.asarray(cost)), compute_expected_gradient(cost))


@pytest.mark.parametrize("as_array", [np.asarray, torch.as_tensor, jnp.asarray, tf.constant])
def test_native_solve_in_uneven_chunks(as_array, monkeypatch):
    monkeypatch.setattr(
        type(Dispatcher().select_ops(as_array(1.0))), "get_chunk_element_count", lambda *_: 900
    )
    rng = np.random.default_rng(0)
    cost, a = rng.standard_normal((7, 29, 4, 4), np.float32), 1 + rng.random((29, 4), np.float32)
    cost[::3] *= 300
    solve = partial(sinkspec.sinkhorn, a=a, eps=1.0, engine="native")
    native = (tf.function(solve) if as_array is tf.constant else solve)(as_array(cost))
    fused = sinkspec.sinkhorn(cost, a, eps=1.0)
    assert np.abs(np.asarray(native.plan) - fused.plan).sum((2, 3)).max() < 1e-3 * a.sum(1).max()


def test_eager_jax_compiles_once_for_a_schedule_of_eps(caplog):
    def run_step(eps):
        return jax.grad(lambda cost: sinkspec.sinkhorn(cost, eps=eps).objective.sum())(cost)

    cost = jnp.asarray(COST, "float32")
    run_step(0.3)
    with jax.log_compiles():
        plan = run_step(0.25)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    np.testing.assert_allclose(plan, sinkspec.sinkhorn(COST, eps=0.25).plan, atol=1e-4)


def test_jax_without_x64_rejects_float64():
    with pytest.raises(TypeError, match=r"a is float64.*jax_enable_x64"):
        sinkspec.sinkhorn(jnp.ones((2, 2)), np.ones(2), eps=1)


def test_jax_reports_bad_weights_by_status_under_jit_and_raises_under_grad():
    def solve_problem(cost):
        return sinkspec.sinkhorn(cost, [1, 1], [1, 2], eps=1)

    result = jax.jit(solve_problem)(jnp.ones((2, 2)))
    assert result.status == sinkspec.Status.UNEQUAL_MASS
    assert jnp.isnan(result.plan).all()
    with pytest.raises(ValueError, match="equal total mass"):
        jax.grad(lambda cost: solve_problem(cost).objective)(jnp.ones((2, 2)))


def compute_tensorflow_hvp(function):
    cost = tf.Variable(COST)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            values = function(cost)
        gradient = inner.gradient(values, cost)
    return outer.gradient(gradient, cost, tf.constant(DIRECTION))


@pytest.mark.parametrize("engine", ["auto", "fused"])
def test_tensorflow_saved_model_with_an_unknown_batch_size(tmp_path, engine):
    module = tf.Module()
    signature = [tf.TensorSpec([None, 7, 5], tf.float64)]
    module.value = tf.function(
        lambda cost: compute_cost(cost, engine=engine), input_signature=signature
    )
    module.value(COST)
    tf.saved_model.save(module, tmp_path)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded, cost = tf.saved_model.load(tmp_path), tf.Variable(COST)
    with tf.GradientTape() as tape:
        values = loaded.value(cost)
    assert_close(values, compute_cost(COST))
    assert_close(tape.gradient(values, cost), compute_expected_gradient(COST))
    with pytest.raises(LookupError, match="only sinkspec's first derivatives"):
        compute_tensorflow_hvp(loaded.value)


def test_tensorflow_second_derivative_across_graph_boundary():
    assert_close(compute_tensorflow_hvp(tf.function(compute_cost)), compute_expected_hvp())


def test_tensorflow_graph_is_native_and_runs_in_another_process(tmp_path):
    def count_iterations(cost, engine="auto"):
        return sinkspec.sinkhorn(cost, **OPTIONS, engine=engine).iterations

    traced = tf.function(count_iterations).get_concrete_function(
        tf.TensorSpec([None, 7, 5], tf.float64)
    )
    assert "PyFunc" not in str(traced.graph.as_graph_def())
    assert (count_iterations(COST, "fused") < count_iterations(COST, "native")).all()
    fused = tf.function(count_iterations)(tf.constant(COST), "fused")
    np.testing.assert_array_equal(fused, count_iterations(COST, "fused"))

    tf.saved_model.save(tf.Module(), tmp_path, signatures=traced)
    program = (
        "import sys, tensorflow as tf\n"
        "serve = tf.saved_model.load(sys.argv[1]).signatures['serving_default']\n"
        f"print(*serve(tf.constant({COST.tolist()}, tf.float64))['output_0'].numpy())"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.split() == list(map(str, count_iterations(tf.constant(COST), "native").numpy()))


def test_tensorflow_graph_compiles_after_running():
    graph = tf.function(lambda cost: compute_cost(cost))
    assert_close(graph(tf.constant(COST)), compute_cost(COST))
    assert_close(
        tf.function(lambda x: graph(x), jit_compile=True)(tf.constant(COST)), compute_cost(COST)
    )


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_tensorflow_variables_get_their_gradients(wrap):
    a, b = np.full(7, 1 / 7), np.full(5, 1 / 5)

    def run_step(cost, a, b, eps):
        with tf.GradientTape() as tape:
            tape.watch([cost, a, b, eps])
            loss = sinkspec.sinkhorn(cost, a, b, eps=eps).objective
            loss += sinkspec.distance_ratio_loss(a, DIRECTION[0, :, 0])
            loss += sinkspec.triplet_loss(cost, DIRECTION, 2 * DIRECTION)
        return tape.gradient(loss, [cost, a, b, eps])

    arrays = COST, a, b, np.float64(0.2)
    expected = run_step(*map(tf.constant, arrays))
    for actual, expected_gradient in zip(
        wrap(run_step)(*map(tf.Variable, arrays)), expected, strict=True
    ):
        assert_close(actual, expected_gradient)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [(lambda f: f, {"engine": "fused"}), (tf.function, {}), (tf.function, {"eps": 0})],
    ids=["fused", "function", "exact"],
)
def test_tensorflow_vectorized_map(wrap, options):
    def solve_problem(cost):
        return sinkspec.sinkhorn(cost, **OPTIONS | options).transport_cost

    assert_close(tf.vectorized_map(wrap(solve_problem), tf.constant(COST)), solve_problem(COST))


@pytest.mark.parametrize("engine", ["auto", "fused"])
def test_tensorflow_vectorized_map_returns_gradient_or_raises(engine):
    def get_loss(x):
        loss = sinkspec.triplet_loss(x, *DIRECTION[:2], engine=engine)
        return loss + tf.reduce_sum(sinkspec.euclidean_cost(x, DIRECTION[2], engine=engine))

    def compute_gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            losses = function(x)
        return tape.gradient(losses, x)

    points, graph = tf.constant(COST), tf.function(get_loss)
    actual = tf.vectorized_map(tf.function(lambda x: compute_gradient(get_loss, x)), points)
    assert_close(actual, [compute_gradient(get_loss, x) for x in points])
    for wrap in (lambda f: f, partial(tf.function, autograph=False)):
        with pytest.raises(LookupError, match="take the gradient inside the mapped function"):
            wrap(lambda x: compute_gradient(partial(tf.vectorized_map, graph), x))(points)


def test_tensorflow_forward_mode_inside_a_graph():
    @tf.function
    def compute_slope(cost):
        with tf.autodiff.ForwardAccumulator(cost, tf.constant(DIRECTION)) as accumulator:
            values = compute_cost(cost, engine="fused")
        return accumulator.jvp(values)

    assert_close(
        compute_slope(tf.constant(COST)), (compute_expected_gradient(COST) * DIRECTION).sum((1, 2))
    )


def test_tensorflow_graph_reports_nan_in_each_argument():
    cost, a, eps = np.ones((4, 2, 2)), np.ones((4, 2)), np.ones(4)
    cost[1, 0, 0] = a[2, 0] = eps[3] = np.nan
    solve = tf.function(lambda cost, a, eps: sinkspec.sinkhorn(cost, a, eps=eps).status)
    errors = [sinkspec.Status[name] for name in ("INVALID_COST", "NONFINITE_WEIGHT", "INVALID_EPS")]
    assert solve(*map(tf.constant, (cost, a, eps))).numpy().tolist() == [0, *errors]


def test_tensorflow_distances_of_unknown_size_do_not_broadcast():
    loss = tf.function(sinkspec.distance_ratio_loss, input_signature=[tf.TensorSpec([None])] * 2)
    assert loss(tf.ones(3), tf.ones(3)).numpy() == pytest.approx(np.log(2))
    with pytest.raises(tf.errors.InvalidArgumentError):
        loss(tf.ones(3), tf.ones(1))


def test_mixed_frameworks_are_rejected():
    with pytest.raises(TypeError, match="one framework"):
        sinkspec.cosine_cost(torch.ones(2, 2), jnp.ones((2, 2)))
