"""Ports in JAX: correct ones first, then ones with a single defect each."""

import jax
import jax.numpy as jnp


@jax.jit
def solve_with_scan(cost, a, b, eps):
    """Symmetric, averaged updates of both potentials, in a fixed number."""

    def update_potentials(potentials, _):
        f, g = potentials
        new_f = jnp.log(a) - jax.nn.logsumexp(g - cost / eps, axis=1)
        new_g = jnp.log(b) - jax.nn.logsumexp(f - cost.T / eps, axis=1)
        return ((f + new_f) / 2, (g + new_g) / 2), None

    (f, g), _ = jax.lax.scan(update_potentials, (0 * a, 0 * b), length=1500)
    return jnp.exp(f[:, None] + g - cost / eps)


def halve_gradient(cost, a, b, eps):
    plan = solve_with_scan(cost, a, b, eps)
    return (plan + jax.lax.stop_gradient(plan)) / 2


def normalise_rows(cost, a, b, eps):
    return solve_with_scan(cost, a, b, eps) / a[:, None]


def compute_relu_abs_loss(x, y):
    z = x - y
    return jnp.sum(jax.nn.relu(z) + jnp.log1p(jnp.exp(-jnp.abs(z)))) / len(x)


def compute_unguarded_norm(f, g):
    return jnp.sqrt(((f[:, None] - g) ** 2).sum(-1))
