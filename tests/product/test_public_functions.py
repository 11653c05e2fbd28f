"""The public functions are plain functions with explicit keywords and complete docstrings."""

import inspect
from importlib import import_module

import pytest

import sinkspec
from sinkspec.backends.registry import BUILT_IN
from sinkspec.spec.signatures import SIGNATURES

pytestmark = pytest.mark.parametrize("name", SIGNATURES)
LOCATIONS = [
    ("sinkspec", ""),
    *[(f"sinkspec.backends.{backend}", "") for backend in BUILT_IN],
    ("sinkspec.backends.numpy", "_vjp"),
]


def describe_parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize(("module_name", "suffix"), LOCATIONS)
def test_function_has_public_parameters(name, module_name, suffix):
    function = getattr(import_module(module_name), name + suffix)
    assert inspect.isfunction(function)
    assert describe_parameters(function) == describe_parameters(getattr(sinkspec, name))
    with pytest.raises(TypeError, match=rf"^{name}{suffix}\(\) got an unexpected .* 'tolerance'"):
        function(tolerance=1)


def test_docstring_sections(name):
    function = getattr(sinkspec, name)
    assert name in sinkspec.__all__
    for heading in ("Args:", "Returns:", "Raises:", "Examples:"):
        assert heading in function.__doc__
    arguments = function.__doc__.partition("Args:")[2].partition("Returns:")[0]
    documented = {
        word
        for line in arguments.splitlines()
        for word in line.split(":")[0].replace(",", " ").split()
    }
    assert set(inspect.signature(function).parameters) <= documented
