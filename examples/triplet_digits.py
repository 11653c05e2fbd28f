"""Embeds handwritten digits in a plane with the distance-ratio loss; writes triplet_digits.png."""

import matplotlib.pyplot as plt
import torch
from torch import nn

from sinkspec.backends.torch.layers import TripletLoss
from sinkspec.conformance import samples

STEPS, BATCH = 1000, 128

torch.manual_seed(0)
images, labels = map(torch.tensor, samples.digits())
pixels = images.flatten(1) / 16
train, test = torch.randperm(len(labels)).split(1400)
network = nn.Sequential(
    nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2)
)


def draw_triplets():
    """Each anchor takes the first of its class, and the first of another, from a random pool."""
    anchors, pool = train[torch.randint(len(train), (2, BATCH))]
    same = (labels[anchors, None] == labels[pool]).byte()
    return torch.stack([anchors, pool[same.argmax(1)], pool[same.argmin(1)]])


@torch.no_grad()
def plot_and_evaluate(axes, title):
    """Draws the held-out digits, and labels each as its nearest training digit."""
    points = network(pixels)
    nearest = train[torch.cdist(points[test], points[train]).argmin(1)]
    accuracy = (labels[nearest] == labels[test]).float().mean().item()
    for digit in range(10):
        axes.scatter(*points[test][labels[test] == digit].T, marker=f"${digit}$", linewidths=0.4)
    axes.set_title(f"{title}: {accuracy:.0%} right")
    print(f"{title}: held-out nearest-neighbour accuracy {accuracy:.1%}")
    return accuracy


figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
before = plot_and_evaluate(left, "Untrained")
criterion = TripletLoss("euclidean")
optimiser = torch.optim.AdamW(network.parameters(), 1e-2, weight_decay=0.2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
for _ in range(STEPS):
    optimiser.zero_grad()
    criterion(*network(pixels[draw_triplets()])).backward()
    optimiser.step()
    schedule.step()
after = plot_and_evaluate(right, "Trained")
figure.savefig("triplet_digits.png")
