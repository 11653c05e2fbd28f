"""The triplet loss over transport costs, in JAX; prints a table.

A digit is an unordered set of nine 4×4 patches. A small network maps each patch to a feature,
and two digits are as far apart as it costs to move one's features onto the other's.
"""

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import sinkspec
from sinkspec.conformance import samples

STEPS, BATCH, LEARNING_RATE, SCALE, EPS = 300, 64, 0.5, 20.0, 0.1

rng = np.random.default_rng(0)
images, labels = samples.digits()
patches = sliding_window_view(np.float32(images / 8 - 1), (4, 4), (1, 2))[:, ::2, ::2]
sets = patches.reshape(-1, 9, 16)
train, test = np.split(rng.permutation(len(sets)), [1400])
gallery = train[:100]
weights = [rng.standard_normal(shape, np.float32) / 4 for shape in ((16, 64), (64, 16))]


def embed_sets(weights, sets):
    return jax.nn.relu(sets @ weights[0]) @ weights[1]


def transport_distance(f, g):
    return SCALE * sinkspec.sinkhorn(sinkspec.cosine_cost(f, g), eps=EPS).transport_cost


@jax.jit
@jax.value_and_grad
def loss_and_gradients(weights, triplets):
    return sinkspec.triplet_loss(*embed_sets(weights, triplets), distance=transport_distance)


def draw_triplets():
    anchors = rng.choice(train, BATCH)
    same, scores = labels[anchors, None] == labels[train], rng.random((BATCH, len(train)))
    return sets[[anchors, train[(scores * same).argmax(1)], train[(scores * ~same).argmax(1)]]]


def measure_accuracy(weights):
    """Of labelling each held-out digit as the nearest of 100 training digits."""
    costs = sinkspec.align(
        embed_sets(weights, sets[test]), embed_sets(weights, sets[gallery]), eps=EPS
    )
    return (labels[gallery][costs.transport_cost.argmin(1)] == labels[test]).mean()


accuracies = []
print("step   loss  held-out accuracy")
for step in range(STEPS + 1):
    loss, gradients = loss_and_gradients(weights, draw_triplets())
    if step % 100 == 0:
        accuracies.append(measure_accuracy(weights))
        print(f"{step:4}  {loss:.3f}  {accuracies[-1]:.1%}")
    weights = [w - LEARNING_RATE * g for w, g in zip(weights, gradients, strict=True)]
