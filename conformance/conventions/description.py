"""A convention in words."""

from collections.abc import Iterator, Sequence

from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention, Parameters

_ROLE_DESCRIPTIONS = {
    "cost": "the cost",
    "scores": "scores (−cost)",
    "logits": "logits (−cost/eps)",
    "gibbs_kernel": "the Gibbs kernel exp(−cost/eps)",
    "a": "the row weights",
    "b": "the column weights",
    "log_a": "the logarithms of the row weights",
    "log_b": "the logarithms of the column weights",
    "eps": "eps",
    "inverse_eps": "1/eps",
    "sweeps": "the sweep count",
    "half_sweeps": "twice the sweep count",
    "none": "None",
    "x": "the distances of similar pairs",
    "y": "the distances of dissimilar pairs",
    "visual": "the visual features",
    "text": "the text features",
    "log_plan": "the plan's logarithm",
    "total_score": "the sum of the plan times its input",
    "converged": "a convergence flag",
    "iterations": "an iteration count",
    "ignore": "an item that is not checked",
} | {role: role.replace("_", " ") for side in roles.POTENTIAL_ROLES.values() for role in side}
_DISTANCE_NAMES = {"euclidean": "Euclidean", "sqeuclidean": "squared Euclidean", "cosine": "cosine"}
_REDUCTION_DESCRIPTIONS = {
    "batchmean": "summed and divided by the batch size",
    "mean": "averaged",
    "sum": "summed",
    "none": "not reduced",
}
_GRAD_DESCRIPTIONS = {
    "fixed_plan": "The gradient treats the plan as a constant.",
    "objective": "Only the objective's gradient is checked.",
    "none": "It has no gradient.",
}


def _join_words(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _describe_role(role: str) -> str:
    return _ROLE_DESCRIPTIONS.get(role, f"the {role.replace('_', ' ')}")


def _describe_parameters(parameters: Parameters) -> str:
    items = []
    for name, value in parameters.arguments.items():
        label = f"argument {name}" if name.isdigit() else name
        described = map(_describe_role, [value] if isinstance(value, str) else value)
        description = _join_words(list(described) or ["nothing"])
        items.append(label if description == label else f"{description} as {label}")
    return _join_words(items + [f"{k}={v!r}" for k, v in parameters.constants.items()] or [""])


def _describe_iteration(convention: Convention) -> str:
    iteration = convention.iteration
    order = f"{iteration.first} first" + ", from the weights" * (iteration.start == "weights")
    if iteration.sweeps:
        return f"{iteration.sweeps:g} Sinkhorn sweep{'s' * (iteration.sweeps != 1)}, {order}"
    stop = f"to a residual of {iteration.tol:g}" if iteration.tol else "to convergence"
    limit = f" or for {iteration.max_sweeps} sweeps, {order}" if iteration.max_sweeps else ""
    return f"Sinkhorn transport {stop}{limit}"


def _describe_computation(convention: Convention) -> str:
    if convention.signature.is_transport:
        parts = [_describe_iteration(convention)]
        if convention.op == "align":
            parts.append(f"on the {_DISTANCE_NAMES[convention.distance or 'cosine']} distance")
        if convention.has_fixed_eps:
            parts.append(f"at eps {convention.eps:g}")
        return f"It computes {', '.join(parts)}."
    if "reduction" not in convention.signature.options:
        return f"It computes {convention.op}."
    distance = f" of {_DISTANCE_NAMES[convention.distance or 'euclidean']} distances"
    loss = "the distance-ratio loss" + distance * (convention.op == "triplet_loss")
    return f"It computes {loss}, {_REDUCTION_DESCRIPTIONS[convention.reduction or 'batchmean']}."


def _describe_returns(convention: Convention) -> Iterator[str]:
    returns = convention.returns
    if returns.roles and (convention.signature.is_transport or len(returns.roles) > 1):
        yield f"It returns {_join_words([_describe_role(role) for role in returns.roles])}."
    if returns.scale != "mass":
        yield f"The plan is scaled so that its {returns.scale} sum to 1."
    if returns.transposed:
        yield f"The {convention.signature.outputs[0].name} is returned transposed."


def _iterate_restrictions(convention: Convention) -> Iterator[str]:
    domain = convention.domain
    if convention.signature.is_transport:
        kinds = {side: convention.get_weight_kind(side) for side in roles.WEIGHT_ROLES}
        sides = [name for name, side in (("row ", "a"), ("column ", "b")) if kinds[side] != "any"]
        if sides:
            masks = " with masks" * ("mask" in kinds.values())
            yield f"uniform {sides[0] * (len(sides) == 1)}weights{masks}"
    if domain.square or domain.size:
        yield f"{domain.size}×{domain.size} problems" if domain.size else "square problems"
    if domain.batch != "any":
        axes = "a batch axis and a head axis" if domain.head_axis else "exactly one batch axis"
        yield "one problem at a time" if domain.batch == "none" else axes
    if domain.min_batch_size:
        yield f"batches of at least {domain.min_batch_size}"
    if domain.max_batch_size:
        yield f"batches of at most {domain.max_batch_size}"
    if domain.dtype:
        yield domain.dtype


def describe_arguments(convention: Convention) -> str:
    parts = (_describe_parameters(each) for each in (convention, convention.constructor))
    return " and ".join(filter(None, parts))


def describe_convention(convention: Convention) -> list[str]:
    """Sentences about the port that state everything which the convention declares."""
    sentences = [_describe_computation(convention)]
    if constructor := _describe_parameters(convention.constructor):
        sentences.append(f"It is constructed with {constructor}.")
    if arguments := _describe_parameters(convention):
        sentences.append(f"It receives {arguments}.")
    sentences += _describe_returns(convention)
    if restrictions := list(_iterate_restrictions(convention)):
        sentences.append(f"It is limited to {_join_words(restrictions)}.")
    if convention.grad != "exact":
        sentences.append(_GRAD_DESCRIPTIONS[convention.grad])
    if constant := convention.deviations.get_added_constant():
        sentences.append(f"Declared deviation: {constant.describe_deviation()}.")
    if convention.deviations.overwrites_inputs:
        sentences.append("Declared deviation: it overwrites its inputs.")
    return sentences
