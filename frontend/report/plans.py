"""Solves real transport problems for the report's pictures, and verifies each plan."""

import base64
import re

import numpy as np

import sinkspec
from sinkspec.conformance import samples
from sinkspec.report.plan_results import (
    ColourPlans,
    ImagePlan,
    PlanResultsV2,
    SentencePlan,
    SolvedPlan,
)
from sinkspec.spec import bounds, transport
from sinkspec.spec.problem import build_problem

_COLOUR_COUNT = 48
_COLOUR_EPS = (0.05, 0.01, 0.002)
_LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)
# One class's prompts differ in cost by about 0.01, so a larger eps gives nearly uniform plans.
_CLIP_EPS = 0.005
_SENTENCE_EPS = 0.05
# In these pairs every word is one token, so the tokens can be labelled without the tokeniser.
_SENTENCE_PAIRS = (4, 9, 11)


def _solve_plan(cost: np.ndarray, eps: float, *weights: np.ndarray) -> SolvedPlan:
    cost, *weights32 = (array.astype(np.float32) for array in (cost, *weights))
    plan = sinkspec.sinkhorn(cost, *weights32, eps=eps).plan
    problem = build_problem(cost, *weights32, eps=eps)
    ratio = bounds.get_plan_error_ratio(plan, problem, transport.solve_problem(problem), "float32")
    return SolvedPlan(eps=eps, error_ratio=ratio, plan=plan.astype(float).round(7).tolist())


def _solve_images() -> list[ImagePlan]:
    clip = samples.load_clip_features()
    nearest = sinkspec.align(clip.visual_value, clip.text, eps=_CLIP_EPS).transport_cost.argmin(1)
    costs = map(sinkspec.cosine_cost, clip.visual_value, clip.text)
    return [
        ImagePlan(
            **vars(_solve_plan(cost, _CLIP_EPS)),
            class_name=clip.classes[index],
            nearest_class=clip.classes[nearest[index]],
            prompts=list(clip.prompts[index]),
            jpeg_base64=base64.b64encode(samples.load_clip_thumbnail(index)).decode(),
        )
        for index, cost in enumerate(costs)
    ]


def _solve_sentence_pair(index: int) -> SentencePlan:
    """The padded problem is solved, and the plan is stored without its padding."""
    sides = samples.load_sentences("query"), samples.load_sentences("doc")
    cost = sinkspec.cosine_cost(*(side.tokens[index] for side in sides))
    a, b = (side.weights[index] for side in sides)
    solved = _solve_plan(cost, _SENTENCE_EPS, a, b)
    solved.plan = np.array(solved.plan)[a > 0][:, b > 0].tolist()
    rows, columns = (["[CLS]", *re.findall(r"\w+|\S", side.text[index]), "[SEP]"] for side in sides)
    return SentencePlan(**vars(solved), row_tokens=rows, column_tokens=columns)


def _solve_colours() -> ColourPlans:
    rows, columns = (
        rgb[np.argsort(rgb @ _LUMINANCE_WEIGHTS)] for rgb in samples.load_colours(_COLOUR_COUNT)
    )
    cost = sinkspec.sqeuclidean_cost(rows, columns)
    plans = [_solve_plan(cost, eps) for eps in _COLOUR_EPS]
    return ColourPlans(row_colours=rows.tolist(), column_colours=columns.tolist(), plans=plans)


def compute_plans() -> PlanResultsV2:
    sentences = [_solve_sentence_pair(index) for index in _SENTENCE_PAIRS]
    return PlanResultsV2(images=_solve_images(), sentences=sentences, colours=_solve_colours())
