"""The real inputs that ship with the package; data/README.md credits them."""

from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

import numpy as np


@cache
def _load_array(archive: str, name: str) -> np.ndarray:
    with (files(__package__) / "data" / f"{archive}.npz").open("rb") as file:
        array = np.load(file)[name]
    array.flags.writeable = False
    return array


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def patch_features() -> np.ndarray:
    """`(16, 196, 384)` float64 of unit length: the 14×14 patches of 16 crops of photographs."""
    return _normalize_vectors(_load_array("photo_patches", "features").astype(np.float64))


def patch_labels() -> np.ndarray:
    """`(16,)`: the photograph of each crop, as an index into `photograph_names()`."""
    return _load_array("photo_patches", "labels")


def photograph_names() -> list[str]:
    return _load_array("photo_patches", "names").tolist()


def draw_images(count: int, patches: int, rng: np.random.Generator) -> np.ndarray:
    """`(count, patches, 384)`: the crops in order, each with a random choice of its patches."""
    features = patch_features()
    patch_indices = [np.sort(rng.permutation(features.shape[1])[:patches]) for _ in range(count)]
    return np.stack([features[i % len(features), rows] for i, rows in enumerate(patch_indices)])


def draw_prompts(classes: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`(classes, count, 384)` synthetic prompts, each the normalised mean of 8 random patches."""
    patches = np.concatenate(patch_features())
    return _normalize_vectors(
        patches[rng.integers(len(patches), size=(classes, count, 8))].mean(axis=2)
    )


def load_colours(count: int = 8192) -> tuple[np.ndarray, np.ndarray]:
    """Two clouds `(count, 3)` of RGB in [0, 1], from two photographs; at most 8,192 each."""
    coffee, rocket = (
        _load_array("photo_colours", name)[:count] / 255 for name in ("coffee", "rocket")
    )
    return coffee, rocket


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Handwritten digits `(1797, 8, 8)` as uint8 from 0 to 16, and their labels."""
    return _load_array("digits", "images"), _load_array("digits", "labels")


class ClipFeatures(NamedTuple):
    """CLIP's features as float32, not normalised. Image i shows class i."""

    visual: np.ndarray
    """`(8, 49, 512)`: the last layer's tokens for the 7×7 patches of each photograph."""
    visual_value: np.ndarray
    """The same from the last block's value path alone, which localises a class better."""
    text: np.ndarray
    """`(8, 4, 512)`: the features of `prompts`."""
    classes: list[str]
    prompts: list[list[str]]
    """By class, four templates filled with its name."""


def load_clip_features() -> ClipFeatures:
    visual, visual_value, text = (
        _load_array("clip_features", name).astype(np.float32) for name in ClipFeatures._fields[:3]
    )
    classes, templates = (
        _load_array("clip_features", key).tolist() for key in ("classes", "templates")
    )
    prompts = [[template.format(name) for template in templates] for name in classes]
    return ClipFeatures(visual, visual_value, text, classes, prompts)


def load_clip_thumbnail(index: int) -> bytes:
    """A 112×112 JPEG of the crop from which `ClipFeatures.visual[index]` was computed."""
    return _load_array("clip_thumbnails", f"jpeg_{index}").tobytes()


class Sentences(NamedTuple):
    """Twelve sentences, padded to one length L."""

    tokens: np.ndarray
    """`(12, L, 384)` float32, not normalised."""
    weights: np.ndarray
    """`(12, L)`: uniform over each sentence's tokens, and 0 on its padding."""
    text: list[str]


def load_sentences(side: Literal["query", "doc"]) -> Sentences:
    """Query i paraphrases document i. L is 14 for the queries and 17 for the documents."""
    tokens, mask, text = (
        _load_array("sentence_tokens", side + key) for key in ("", "_mask", "_text")
    )
    return Sentences(tokens.astype(np.float32), mask / mask.sum(-1, keepdims=True), text.tolist())
