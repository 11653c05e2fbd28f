"""What a parameter's name suggests. A hint only orders the probes, which decide."""

import re

from sinkspec.conformance.identification.signatures import Parameter

_ROW_WEIGHTS = r"a|r|u|p|mu|alpha|w[_x1]+|.*(row|source|src|left).*|(weights?|marginals?)_?[ax1]"
_COLUMN_WEIGHTS = (
    r"b|c|v|q|nu|beta|w[_y2]+|.*(col|target|tgt|dst|right).*|(weights?|marginals?)_?[by2]"
)
# The first group of patterns that matches a name gives its hints.
_PATTERN_GROUPS = [
    {
        "threshold": r".*(tol|thr|stop|precision|delta).*",
        "count": r".*(iter|step|sweep|loop|repeat|round).*|k|n_?it|its?",
        "device": r"device",
        "unit": r".*(world|gpus|replicas).*",
        "none": r"(.*_)?(key|rng|seed|generator|group|labels?)",
        "offset": r".*(margin|noise|dropout)(_.*)?",
        "index_tuple": r".*(indices|triplet_ind).*",
    },
    {
        "row_padding": r"(?=.*pad)(?!.*(col|key|tgt|target|_[by2k]$)).*",
        "column_padding": r"(?=.*pad)(?!.*(row|query|src|source|_[ax1q]$)).*",
    },
    {
        "row_mask": r"(?=.*(mask|valid))(?!.*(col|key|tgt|target|_?[by2]$)).*",
        "column_mask": r"(?=.*(mask|valid))(?!.*(row|query|src|source|_?[ax1]$)).*",
    },
    {
        "eps": r".*(eps|temp|lambd|lmbd|gamma|blur|reg).*|tau|t|lam|lamb",
        "anchor": r"anc.*|query|(.*_)?anchors?(_.*)?",
        "positive": r"(.*_)?(pos.*|similar|ap|d_?p)",
        "negative": r"(.*_)?(neg.*|dissimilar|an|d_?n)",
    },
    {
        "matrix": r".*(cost|dist|score|logit|sim|kernel|mat|affin|out).*|[cmkqpszdx]|log_alpha",
        "a": _ROW_WEIGHTS,
        "b": _COLUMN_WEIGHTS,
        "log_a": rf"log_?({_ROW_WEIGHTS})",
        "log_b": rf"log_?({_COLUMN_WEIGHTS})",
        "size": r"[mn]\d?|n_?(rows|cols|points|samples)|size|.*_count",
    },
]
_OP_PATTERNS = {
    "sinkhorn": r"sinkhorn|transport|wasser|knopp|stochastic|(^|_)ot($|_)",
    "align": r"sinkhorn|transport|wasser|align",
    "triplet_loss": r"triplet",
    "distance_ratio_loss": r"ratio",
    "cosine_cost": r"cos(?!t)",
    "sqeuclidean_cost": r"sq",
    "euclidean_cost": r"eucl|dist",
}


def get_hints(parameter: Parameter) -> list[str]:
    name = parameter.name.rpartition(".")[2].lower().strip("_")
    for patterns in _PATTERN_GROUPS:
        if hints := [hint for hint, pattern in patterns.items() if re.fullmatch(pattern, name)]:
            return hints
    return []


def is_op_suggested(op: str, function_name: str) -> bool:
    return re.search(_OP_PATTERNS.get(op, op), function_name.lower()) is not None


def guess_matrix_role(name: str) -> str:
    """For a port that no probe explains."""
    patterns = {"logits": "log", "scores": "score|sim|out", "gibbs_kernel": "kernel|^k$"}
    return next((role for role, each in patterns.items() if re.search(each, name.lower())), "cost")
