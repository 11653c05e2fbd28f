"""Hypotheses about a wrong gradient, tested for one output at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from sinkspec.conformance.checks.check import get_failed_checks
from sinkspec.conformance.checks.families import Family
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.checks.results import check_derivative, has_wrong_shape
from sinkspec.conformance.diagnosis.detached_scalings import generate_truncated_pullbacks
from sinkspec.conformance.diagnosis.hypotheses import (
    compute_relative_error,
    detect_constant_factor,
    detect_lower_precision,
    find_matching_models,
)
from sinkspec.conformance.execution.protocol import (
    ExecutionRequest,
    ExecutionResult,
    ImplementationHost,
)
from sinkspec.conformance.storage.check_results import DerivativeMode
from sinkspec.spec.operations import Arrays

_GRAD_CAUSES = {
    "fixed_plan": "the plan is detached inside the value, as with grad='fixed_plan'",
    "exact": "the gradient flows through the plan, as with grad='exact'",
}


def find_causes(
    test_input: TestInput,
    request: ExecutionRequest,
    gradients: Arrays,
    host: ImplementationHost | None,
) -> Iterator[str]:
    if request.derivative_mode != DerivativeMode.REVERSE:
        return
    for output_name, cotangent in request.cotangents.items():
        single_request, actual = replace(request, cotangents={output_name: cotangent}), gradients
        if host and len(request.cotangents) > 1:
            actual = host.execute_request(single_request).outputs
        expected = test_input.get_expected_derivative(DerivativeMode.REVERSE, [output_name])
        checks = check_derivative(
            ExecutionResult(actual), test_input.directions, DerivativeMode.REVERSE, expected
        )
        if get_failed_checks(checks) and not has_wrong_shape(checks):
            yield from islice(_test_hypotheses(test_input, single_request, actual, host), 1)


def _test_hypotheses(
    test_input: TestInput,
    request: ExecutionRequest,
    gradients: Arrays,
    host: ImplementationHost | None,
) -> Iterator[str]:
    ((output_name, cotangent),) = request.cotangents.items()
    call, oracle, directions = test_input.call, test_input.oracle, test_input.directions
    names = [name for name in directions.wrt if name in gradients]

    def scale_gradients(arrays: Arrays) -> Arrays:
        scaled = {name: arrays[name] * directions.argument_units[name] for name in names}
        return directions.project_to_equal_mass(scaled)

    def flatten_gradients(arrays: Arrays) -> np.ndarray:
        return np.concatenate([array.ravel() for array in scale_gradients(arrays).values()])

    true_gradients = test_input.get_expected_derivative(DerivativeMode.REVERSE, [output_name])
    actual, expected = flatten_gradients(gradients), flatten_gradients(true_gradients)
    if not all(np.isfinite(gradient).all() for gradient in gradients.values()):
        yield "the gradient has NaN or inf, as from log 0, 0/0 or the root of 0"
    if oracle.family is Family.ELEMENTWISE_LOSS:
        x, y = (call.arrays[name] for name in call.signature.required_names)
        if np.array_equal(x, y):
            yield "the gradient is wrong at x = y, where max and abs are not differentiable"
    if not actual.any():
        yield f"the {output_name} is detached"
    if host:
        rescaled_request = replace(request, cotangents={output_name: -2 * cotangent})
        rescaled = host.execute_request(rescaled_request).outputs
        if rescaled and compute_relative_error(flatten_gradients(rescaled), actual) < 1e-3:
            yield "the backward pass ignores its cotangent"
    if oracle.is_transport:
        models = {
            cause: flatten_gradients(
                oracle.operation.compute_vjp(oracle.arguments | {"grad": grad}, request.cotangents)
            )
            for grad, cause in _GRAD_CAUSES.items()
        }
        yield from find_matching_models(actual, expected, models)
        for cause, pull_back in generate_truncated_pullbacks(oracle):
            arguments = oracle.arguments | {"grad": "exact", "pull_back_scalings": pull_back}
            model = flatten_gradients(oracle.operation.compute_vjp(arguments, request.cotangents))
            yield from find_matching_models(actual, expected, {cause: model})
    yield from detect_constant_factor("the gradient", actual, expected)
    scaled_actual, scaled_expected = scale_gradients(gradients), scale_gradients(true_gradients)
    for name in names:
        if scaled_expected[name].any() and not gradients[name].any():
            yield f"no gradient reaches {name}"
        label = f"the gradient in {name}"
        yield from detect_constant_factor(label, scaled_actual[name], scaled_expected[name])
    if call.dtype == "float64" and (error := compute_relative_error(actual, expected)) < 1e-5:
        yield from detect_lower_precision(error, call.dtype)
