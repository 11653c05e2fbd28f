"""A port's parameters as plain records. They are read in the worker process."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from sinkspec.conformance.execution import port_loading
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.execution.port_loading import PortClass, PortTarget
from sinkspec.conformance.storage.convention import Constant, Convention, Parameters

_NAMESPACE_NAMES = ("args", "cfg", "conf", "config", "flags", "hparams", "opt", "opts", "params")


class Parameter(NamedTuple):
    name: str
    """A position from "0", a name, or `NAMESPACE.ATTRIBUTE`."""
    is_constructor: bool = False
    is_required: bool = True
    default: bool | int | float | None = None
    """None also for a default of another type."""
    annotation: str = ""

    def format_key(self, table: str) -> str:
        """Its key in a convention, in the table "arguments" or "constants"."""
        return f"{'constructor.' * self.is_constructor}{table}.{self.name}"


def _select_table(convention: Convention, parameter: Parameter) -> Parameters:
    return convention.constructor if parameter.is_constructor else convention


def get_value(convention: Convention, parameter: Parameter) -> Constant | None:
    """The parameter's constant or default, and None if it has a role."""
    table = _select_table(convention, parameter)
    if parameter.name in table.arguments:
        return None
    return table.constants.get(parameter.name, parameter.default)


def assign_parameter(
    convention: Convention,
    parameter: Parameter,
    role: str | None = None,
    constant: Constant | None = None,
    **changes: Any,
) -> Convention:
    """`convention` with a role or a constant for `parameter`, and with other changed fields."""
    table, name = _select_table(convention, parameter), parameter.name
    arguments = {k: v for k, v in table.arguments.items() if k != name}
    constants = {k: v for k, v in table.constants.items() if k != name}
    if role is not None:
        arguments[name] = role
    elif constant is not None:
        constants[name] = constant
    if parameter.is_constructor:
        constructor = Parameters(arguments=arguments, constants=constants)
        return replace(convention, constructor=constructor, **changes)
    return replace(convention, arguments=arguments, constants=constants, **changes)


def _find_namespace_attributes(target: PortTarget) -> dict[str, list[str]]:
    """The attributes that the port's source reads from objects such as `args`, by object."""
    try:
        source = inspect.getsource(port_loading.get_definition(target))
        tree = ast.parse(textwrap.dedent(source))
    except (OSError, TypeError, SyntaxError):
        return {}
    attributes: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None) or getattr(node.value, "attr", "")
            if owner.lower() in _NAMESPACE_NAMES and node.attr not in attributes.get(owner, []):
                attributes.setdefault(owner, []).append(node.attr)
    return attributes


def _iterate_parameters(target: PortTarget) -> Iterator[Parameter]:
    namespaces, names = _find_namespace_attributes(target), set()
    for is_constructor, signature in [
        (False, port_loading.get_call_signature(target)),
        (True, port_loading.get_constructor_signature(target)),
    ]:
        for each in port_loading.get_named_parameters(signature):
            names.add(each.name)
            if each.name in namespaces and each.default in (each.empty, None):
                yield from (
                    Parameter(f"{each.name}.{x}", is_constructor) for x in namespaces[each.name]
                )
                continue
            default = each.default if type(each.default) in (bool, int, float) else None
            annotation = getattr(each.annotation, "__name__", str(each.annotation))
            yield Parameter(
                each.name, is_constructor, each.default is each.empty, default, annotation
            )
    # A training script sets such a global in its `main`, which an import does not run.
    module_globals = port_loading.get_module_globals(target)
    for name in sorted(namespaces.keys() - names):
        is_instance = not isinstance(target, PortClass) and not inspect.isroutine(target)
        if module_globals.get(name) is None and not is_instance:
            yield from (Parameter(f"{name}.{attribute}") for attribute in namespaces[name])


def read_parameters(executor: Executor) -> list[Parameter]:
    """Those of the call, and then those of the constructor."""
    assert executor.port_target is not None
    return list(_iterate_parameters(executor.port_target))
