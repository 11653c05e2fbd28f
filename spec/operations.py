"""The reference of each operation, with its first and second derivatives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sinkspec.spec import alignment, costs, loss, transport, transport_gradients
from sinkspec.spec.arrays import to_float64
from sinkspec.spec.signatures import SIGNATURES, Signature

Arrays = dict[str, np.ndarray]
Arguments = Mapping[str, Any]

# The complex step. Nothing is subtracted, so it can be small enough for its square to vanish.
# For transport it must also be far below the smallest weight.
_STEP, _TRANSPORT_STEP = 2.0**-80, 2.0**-200


class Operation(NamedTuple):
    signature: Signature
    reference: Callable[..., Any]
    pullback: Callable[..., Arrays]

    def compute_outputs(self, arguments: Arguments) -> Arrays:
        result = self.reference(**arguments)
        if self.signature.is_transport:
            return result._asdict()
        return {self.signature.outputs[0].name: np.asarray(result)}

    def compute_vjp(self, arguments: Arguments, cotangents: Arrays) -> Arrays:
        if self.signature.is_transport:
            return self.pullback(cotangents, **arguments)
        return self.pullback(cotangents[self.signature.outputs[0].name], **arguments)

    def compute_jvp(self, arguments: Arguments, tangents: Arrays) -> Arrays:
        outputs = self.compute_outputs(self._add_complex_step(arguments, tangents))
        names = self.signature.differentiable_outputs
        return self._extract_derivatives({name: outputs[name] for name in names})

    def compute_hvp(self, arguments: Arguments, cotangents: Arrays, tangents: Arrays) -> Arrays:
        """The derivative of `compute_vjp` along `tangents`."""
        perturbed = self._add_complex_step(arguments, tangents)
        return self._extract_derivatives(self.compute_vjp(perturbed, cotangents))

    @property
    def _step_size(self) -> float:
        return _TRANSPORT_STEP if self.signature.is_transport else _STEP

    def _add_complex_step(self, arguments: Arguments, tangents: Arrays) -> Arguments:
        perturbed = {
            name: np.asarray(
                to_float64(arguments[name]) + 1j * self._step_size * to_float64(tangent)
            )
            for name, tangent in tangents.items()
        }
        return {**arguments, **perturbed}

    def _extract_derivatives(self, outputs: Arrays) -> Arrays:
        return {
            name: np.where(np.isnan(y), np.nan, y.imag / self._step_size)
            for name, y in outputs.items()
        }


def _find_reference(function_name: str) -> Callable[..., Any]:
    modules = (loss, costs, transport, transport_gradients, alignment)
    return next(vars(module)[function_name] for module in modules if function_name in vars(module))


OPERATIONS = {
    name: Operation(signature, _find_reference(name), _find_reference(f"{name}_vjp"))
    for name, signature in SIGNATURES.items()
}
