"""Converts and checks the arguments of a public call, by the operation's signature."""

from functools import lru_cache
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import NO_OPTIONS, Array, Record
from sinkspec.backends.algorithms.transport.types import AlignInputs, SolveOptions, TransportInputs
from sinkspec.backends.engines import select_engine
from sinkspec.spec import rules
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.signatures import SIGNATURES, Signature

_DEFAULT_MASS_TOL = rules.get_mass_tolerance([])


class ValidatedCall(NamedTuple):
    inputs: Record
    """The signature's arrays, on one device and in the working dtype."""
    options: Any
    engine: Engine


def validate_inputs(xp: Ops, signature: Signature, inputs: Record, options: Any) -> Record:
    """For an operation whose arrays are all required and whose options are all named choices."""
    if not xp.share_working_dtype(inputs):
        inputs = type(inputs)(**_convert_arrays(xp, signature, inputs._asdict()))
    _check_call(xp, signature, inputs._fields, tuple([tuple(x.shape) for x in inputs]), options)
    return inputs


def validate_transport_call(
    xp: Ops,
    operation_name: str,
    data: dict[str, Any],
    *,
    a: Any,
    b: Any,
    eps: Any,
    tol: float | None,
    max_iter: int | None,
    sweeps: int | None,
    init: Any,
    grad: str,
    engine: str,
) -> ValidatedCall:
    """`data` has the required arrays by name: `cost`, or `visual` and `text`."""
    signature, arguments = SIGNATURES[operation_name], data
    mass_tol, mass_tol_per_point = _DEFAULT_MASS_TOL, 0.0
    if a is not None or b is not None:
        weights = {name: w for name, w in (("a", a), ("b", b)) if w is not None}
        arguments = {**arguments, **weights}
        dtypes = [xp.get_dtype(w) for w in weights.values()]
        mass_tol = rules.get_mass_tolerance(dtypes)
        mass_tol_per_point = rules.get_mass_tolerance_per_point(dtypes)
    scalar_eps = None
    if isinstance(eps, rules.NUMBERS):
        scalar_eps = rules.check_nonnegative("eps", eps)
    else:
        arguments = {**arguments, "eps": eps}
    if init is not None:
        arguments = {**arguments, **_get_initial_potentials(init)}
    arrays = arguments
    if not xp.share_working_dtype(arguments.values()):
        arrays = _convert_arrays(xp, signature, arguments)
    _check_call(
        xp, signature, tuple(arrays), tuple([tuple(x.shape) for x in arrays.values()]), NO_OPTIONS
    )
    if len(arrays) > len(data):
        arrays = _prepare_optional_arrays(xp, signature, arrays)
    inputs = TransportInputs(**arrays) if "cost" in data else AlignInputs(**arrays)

    if grad != "exact":
        rules.check_choice("grad", grad, rules.GRADS)
    dtype = xp.get_dtype(inputs[0])
    smallest_eps = rules.SMALLEST_EPS[dtype]
    if scalar_eps is not None and (0 < scalar_eps < smallest_eps or scalar_eps > 1 / smallest_eps):
        raise ValueError(
            f"eps is out of range for {dtype}, got {scalar_eps}; pass a value from "
            f"{smallest_eps:g} to {1 / smallest_eps:g}, or 0 for the unregularised plan"
        )
    options = SolveOptions(
        scalar_eps,
        rules.DEFAULT_TOL[dtype] if tol is None else rules.check_nonnegative("tol", tol),
        rules.DEFAULT_MAX_ITER if max_iter is None else rules.check_count("max_iter", max_iter),
        None if sweeps is None else rules.check_count("sweeps", sweeps),
        mass_tol,
        grad == "fixed_plan",
        mass_tol_per_point,
    )
    if sweeps is not None and (scalar_eps == 0 or max_iter is not None or init is not None):
        raise ValueError(
            f"sweeps={sweeps} runs exactly that many sweeps from v = 1, so it takes no max_iter, "
            "init or eps=0; remove either sweeps or those arguments"
        )
    return ValidatedCall(inputs, options, select_engine(xp, engine, inputs[0]))


def _get_initial_potentials(init: Any) -> dict[str, Any]:
    pair = (init.f, init.g) if isinstance(init, SinkhornResult) else init
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"init must be a pair (f, g) or a result, got {type(init).__name__}")
    init_f, init_g = pair
    return {"init_f": init_f, "init_g": init_g}


def _prepare_optional_arrays(
    xp: Ops, signature: Signature, arrays: dict[str, Array]
) -> dict[str, Array]:
    prepared = {}
    for spec in signature.arrays:
        if spec.name in arrays:
            x = arrays[spec.name]
            if spec.first_batch_axis and len(x.shape) == len(spec.core_dimensions) + 1:
                x = x[:, None, :]
            prepared[spec.name] = x if spec.is_differentiable else xp.detach(x)
    return prepared


def _check_shapes_and_choices(
    signature: Signature, names: tuple[str, ...], shapes: tuple[Any, ...], options: Any
) -> None:
    for name, value in zip(options._fields, options, strict=True):
        rules.check_choice(name, value, rules.OPTION_CHOICES[name])
    signature.resolve_sizes(dict(zip(names, shapes, strict=True)))


_check_with_cache = lru_cache(maxsize=1024)(_check_shapes_and_choices)


def _check_call(xp: Ops, *arguments: Any) -> None:
    """`_check_shapes_and_choices`, cached because it takes longer than a small operation."""
    if not xp.is_tracing_bytecode:
        try:
            return _check_with_cache(*arguments)
        except TypeError:  # a symbolic size or an invalid option cannot be hashed
            pass
    return _check_shapes_and_choices(*arguments)


def _convert_arrays(xp: Ops, signature: Signature, arguments: dict[str, Any]) -> dict[str, Array]:
    """The arguments as arrays of the working dtype, on one device."""
    dtypes, deciding_dtypes, device, device_source = {}, {}, None, ""
    given = [(spec, arguments[spec.name]) for spec in signature.arrays if spec.name in arguments]
    for spec, value in given:
        name, own_device = spec.display_name, xp.get_device(value)
        dtypes[name] = xp.get_dtype(value)
        if spec.determines_dtype:
            deciding_dtypes[name] = dtypes[name]
        if own_device is not None and device is None:
            device, device_source = own_device, name
        elif own_device is not None and own_device != device:
            raise ValueError(
                f"{device_source} is on {device} but {name} is on {own_device}; "
                "move them to one device"
            )
    if len(deciding_dtypes) < len(dtypes):
        rules.get_working_dtype(dtypes)  # raises for a dtype that cannot be cast
    widest_float = xp.widest_float
    dtype = rules.get_working_dtype(deciding_dtypes, widest_float)
    if dtype == "float64" != widest_float:
        name = next(name for name in deciding_dtypes if deciding_dtypes[name] == dtype)
        raise TypeError(
            f"{name} is float64, which this backend would narrow; "
            "enable 64-bit mode (jax_enable_x64) or pass float32"
        )
    return {spec.name: _convert_array(xp, spec, value, dtype, device) for spec, value in given}


def _convert_array(xp: Ops, spec: Any, value: Any, dtype: str, device: Any) -> Array:
    if value is None or isinstance(value, str | bytes | dict | complex):
        raise TypeError(f"{spec.display_name} must be an array of real numbers, got {value!r:.60}")
    try:
        return xp.asarray(value, dtype, device)
    except (TypeError, ValueError) as error:
        message = f"{spec.display_name} must be an array of real numbers: {error}"
        raise TypeError(message) from error
