"""Cases from real text: CLIP's patch and prompt features, and padded sentence tokens.

CLIP's cosine costs lie between 0.5 and 1 and differ little among one class's prompts, so the plans
are nearly uniform at eps 0.1. The features are far from unit length.
"""

import numpy as np

from sinkspec.conformance import samples
from sinkspec.conformance.cases.case import HALF_DTYPES, Case, Rng, declare_cases
from sinkspec.conformance.cases.problems import override_arrays
from sinkspec.spec import costs, rules
from sinkspec.spec.operations import Arrays

CASES: list[Case] = []


def _build_clip_features(rng: Rng) -> Arrays:
    clip = samples.load_clip_features()
    return {"visual": clip.visual[:3], "text": clip.text[:5]}


def _build_clip_costs(rng: Rng) -> Arrays:
    clip = samples.load_clip_features()
    cost = costs.cosine_cost(clip.visual_value[:4, None], clip.text[:5])
    return {"cost": cost.reshape(20, 49, 4)}  # the shape of "prompts", so no new compilation


def _build_sentence_features(rng: Rng) -> Arrays:
    queries, documents = samples.load_sentences("query"), samples.load_sentences("doc")
    return {
        "visual": queries.tokens[:4],
        "text": documents.tokens[:5],
        "a": queries.weights[:4],
        "b": documents.weights[:5],
    }


def _build_sentence_costs(rng: Rng) -> Arrays:
    queries, documents = samples.load_sentences("query"), samples.load_sentences("doc")
    cost = costs.cosine_cost(queries.tokens, documents.tokens)
    return {"cost": cost, "a": queries.weights, "b": documents.weights}


def _build_clip_points(rng: Rng) -> Arrays:
    clip = samples.load_clip_features()
    return {"f": clip.visual[0], "g": np.concatenate(clip.text)}


def _build_clip_triplets(rng: Rng) -> Arrays:
    clip = samples.load_clip_features()
    prompts = clip.text[:, 0]
    return {"anchor": clip.visual.mean(1), "positive": prompts, "negative": np.roll(prompts, 1, 0)}


def _build_sentence_triplets(rng: Rng) -> Arrays:
    queries, documents = (
        np.einsum("sl,sld->sd", sentences.weights, sentences.tokens)
        for sentences in (samples.load_sentences("query"), samples.load_sentences("doc"))
    )
    return {"anchor": queries, "positive": documents, "negative": np.roll(documents, 1, 0)}


CLIP = "CLIP's patches against its text prompts"
SENTENCES = "tokens of paraphrased sentences, with zero weights on the padding"

add_case = declare_cases(CASES, "sinkhorn", eps=0.1)
add_case("clip", CLIP, _build_clip_costs, potentials=True, gradients=True)
add_case(
    "clip-sharp", f"{CLIP}, at its temperature 0.01", _build_clip_costs, eps=0.01, gradients=True
)
add_case("clip-half", f"{CLIP}, in half precision", _build_clip_costs, dtypes=HALF_DTYPES)
add_case("sentences", SENTENCES, _build_sentence_costs, gradients=True)
add_case("sentences-exact", f"{SENTENCES}, at eps=0", _build_sentence_costs, eps=0, wrt=())

add_case = declare_cases(CASES, "align", gradients=True)
add_case("clip", CLIP, _build_clip_features, potentials=True)
add_case(
    "clip-plot",
    f"{CLIP}, by PLOT's recipe",
    _build_clip_features,
    sweeps=5,
    grad="fixed_plan",
    every_engine=True,
)
add_case(
    "clip-learned-eps",
    f"{CLIP}, with an array eps of 0.01",
    override_arrays(_build_clip_features, eps=np.array(0.01)),
)
add_case("clip-half", f"{CLIP}, in half precision", _build_clip_features, dtypes=HALF_DTYPES)
add_case("sentences", SENTENCES, _build_sentence_features)

add_case = declare_cases(CASES, "triplet_loss", gradients=True)
CLIP_TRIPLETS = "an image, its class's prompt and another class's"
add_case("clip", CLIP_TRIPLETS, _build_clip_triplets, distance="cosine", every_engine=True)
add_case(
    "clip-half", f"{CLIP_TRIPLETS}, in half precision", _build_clip_triplets, dtypes=HALF_DTYPES
)
add_case("sentences", "a sentence, its paraphrase and another sentence", _build_sentence_triplets)

for distance in rules.DISTANCES:
    add_case = declare_cases(CASES, f"{distance}_cost", gradients=True)
    add_case("clip", CLIP, _build_clip_points)
    add_case("clip-half", f"{CLIP}, in half precision", _build_clip_points, dtypes=HALF_DTYPES)
