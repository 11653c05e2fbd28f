"""Trains a PLOT-style head in PyTorch, JAX and TensorFlow from one start; writes plot_head.png.

Each of eight photographs is a class. Its four prompts start as CLIP's features of real text, such
as "a close-up photo of cat.", and are tuned on half of the photograph's patches.
"""

import io
import textwrap

import jax
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
import torch

import sinkspec
from sinkspec.conformance import samples

STEPS, LEARNING_RATE, EPS = 25, 0.008, 0.01
SCALE = 100.0  # CLIP's logit scale

clip = samples.load_clip_features()
images, held_out = clip.visual_value[:, 0::2], clip.visual_value[:, 1::2]  # a chequerboard
targets = np.arange(len(clip.classes))
start = clip.text / np.linalg.norm(clip.text, axis=-1, keepdims=True)


def compute_logits(visual, prompts):
    """The head, in any framework."""
    return SCALE * (1 - sinkspec.align(visual, prompts, eps=EPS).transport_cost)


def torch_step(prompts):
    prompts = torch.tensor(prompts, requires_grad=True)
    scores = compute_logits(torch.tensor(images), prompts)
    loss = torch.nn.functional.cross_entropy(scores, torch.tensor(targets).long())
    return loss.detach(), *torch.autograd.grad(loss, prompts)


@jax.jit
@jax.value_and_grad
def jax_step(prompts):
    return -jax.nn.log_softmax(compute_logits(images, prompts))[
        np.arange(len(targets)), targets
    ].mean()


@tf.function
def tensorflow_step(prompts):
    with tf.GradientTape() as tape:
        tape.watch(prompts)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            targets, compute_logits(images, prompts)
        )
        loss = tf.reduce_mean(losses)
    return loss, tape.gradient(loss, prompts)


def train_prompts(step):
    prompts, losses = start, []
    for _ in range(STEPS):
        loss, gradient = step(prompts)
        prompts = prompts - LEARNING_RATE * np.asarray(gradient)
        losses.append(float(loss))
    return prompts, np.array(losses)


prompts, curves = {}, {}
prompts["PyTorch"], curves["PyTorch"] = train_prompts(torch_step)
prompts["JAX"], curves["JAX"] = train_prompts(jax_step)
prompts["TensorFlow"], curves["TensorFlow"] = train_prompts(
    lambda p: tensorflow_step(tf.constant(p))
)
gap = np.ptp(list(curves.values()), axis=0).max()
before, after = (
    (compute_logits(held_out, text).argmax(1) == targets).sum()
    for text in (start, prompts["PyTorch"])
)
print(f"The three loss curves differ by at most {gap:.1e}.")
print(f"Held-out patches identify {before} of 8 photographs before tuning, and {after} after.")

figure = plt.figure(figsize=(11, 5.6), layout="constrained")
left, maps = figure.subfigures(1, 2, width_ratios=(2, 3))
axes = left.subplots()
for (name, curve), style in zip(curves.items(), ("-", "o", "x"), strict=True):
    axes.semilogy(curve, style, fillstyle="none", label=name)
axes.set(xlabel="step", ylabel="cross-entropy", title="One head, three frameworks")
axes.legend()
maps.suptitle("The patches that each tuned prompt receives")
plans = sinkspec.align(clip.visual_value, prompts["PyTorch"], eps=EPS).plan
grid = maps.subplots(4, 5, subplot_kw={"xticks": [], "yticks": []})
for label, (photograph, *heat_maps) in zip((0, 1, 3, 4), grid, strict=True):
    photograph.imshow(plt.imread(io.BytesIO(samples.load_clip_thumbnail(label)), "jpeg"))
    for axes, column, text in zip(
        heat_maps, plans[label, label].T, clip.prompts[label], strict=True
    ):
        axes.imshow(column.reshape(7, 7), vmin=0, vmax=1 / 49)
        axes.set_title(textwrap.fill(text, 22), fontsize=7)
figure.savefig("plot_head.png")
