"""Imports a user's function, class, method or layer, and reads its signature."""

import ast
import inspect
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module, util
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

from sinkspec.conformance.errors import CannotRunError, PortImportError, PortNotFoundError

# The methods to which a PyTorch module and a Keras layer pass their arguments.
_LAYER_METHOD_NAMES = ("forward", "call")
_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class PortSource(NamedTuple):
    location: str
    """A `.py` file or a module."""
    function_name: str

    @property
    def is_file(self) -> bool:
        return self.location.endswith(".py")


class PortClass(NamedTuple):
    """A port that must be constructed before it is called."""

    constructor: Callable[..., Any]
    method_name: str = "__call__"

    def get_method(self, instance: Any) -> Callable[..., Any]:
        return instance if self.method_name == "__call__" else getattr(instance, self.method_name)


PortTarget = Callable[..., Any] | PortClass


def _is_dotted_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def parse_source(source: str) -> PortSource:
    """Validates `FILE.py:FUNCTION` or `MODULE:FUNCTION` as far as it can without an import."""
    location, _, function_name = source.rpartition(":")
    parsed = PortSource(location, function_name)
    if not location or not _is_dotted_name(function_name):
        raise CannotRunError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, got {source!r}")
    if parsed.is_file and not Path(location).is_file():
        raise PortNotFoundError(f"no such file: {location}")
    if not parsed.is_file and not _is_dotted_name(location):
        raise CannotRunError(f"{location} is neither a .py file nor the name of a module")
    return parsed


def _execute_module(name: str, path: Path) -> Any:
    """`path` is a file or a package's directory."""
    # A file named like a loaded module, such as torch.py, must not replace that module.
    name = f"{name}_port" if name in sys.modules else name
    file = path / "__init__.py" if path.is_dir() else path
    module_spec: Any = util.spec_from_file_location(name, file)
    if not file.is_file():
        module_spec = ModuleSpec(name, None, is_package=True)
        module_spec.submodule_search_locations = [str(path)]
    sys.modules[name] = module = util.module_from_spec(module_spec)
    if file.is_file():
        module_spec.loader.exec_module(module)
    return module


def _import_file(path: Path) -> Any:
    """Imports the enclosing package too if, and only if, the file has relative imports."""
    nodes = ast.walk(ast.parse(path.read_bytes(), path.name))
    import_level = max(
        (each.level for each in nodes if isinstance(each, ast.ImportFrom)), default=0
    )
    root = path.parents[import_level - 1] if import_level else path
    while (root.parent / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    sys.path.append(str(root.parent))  # for absolute imports of the file's own package
    if not import_level:
        sys.path.insert(0, str(path.parent))
        return _execute_module(path.stem, path)
    sys.path.append(str(path.parent))
    package = _execute_module(root.name.replace(".", "_"), root)
    parts = [part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"]
    return import_module(".".join([package.__name__, *parts]))


def _get_class(target: Any) -> type | None:
    unwrapped = target.func if isinstance(target, partial) else target
    return unwrapped if inspect.isclass(unwrapped) else None


def load_function(source: str) -> PortTarget:
    """Imports the user's module, which runs its code, and returns the function or class.

    Raises:
        PortNotFoundError: The file, module or function does not exist.
        PortImportError: Importing the module raised an exception.
    """
    location, function_name = parsed = parse_source(source)
    sys.path.insert(len(sys.path) if parsed.is_file else 0, str(Path.cwd()))
    try:
        module = (
            _import_file(Path(location).resolve()) if parsed.is_file else import_module(location)
        )
    except (Exception, SystemExit) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == location
        error_type = PortNotFoundError if is_absent else PortImportError
        raise error_type(f"cannot import {location}: {type(error).__name__}: {error}") from None
    *owner_names, name = function_name.split(".")
    try:
        owner = reduce(getattr, owner_names, module)
        function = getattr(owner, name)
    except AttributeError:
        raise PortNotFoundError(f"{location} has no function {function_name!r}") from None
    if not callable(function):
        raise PortNotFoundError(f"{source} is not a function")
    if inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name, None)):
        # A layer's own `__call__` sets up what its method needs.
        is_layer_method = name in _LAYER_METHOD_NAMES and "__call__" in dir(owner)
        return PortClass(owner, "__call__" if is_layer_method else name)
    # A class whose instances cannot be called is a function that returns an object.
    return PortClass(function) if "__call__" in dir(_get_class(function)) else function


def get_definition(target: PortTarget) -> Any:
    """The function or class that the user wrote, without partials and decorators."""
    definition: Any = target.constructor if isinstance(target, PortClass) else target
    while isinstance(definition, partial):
        definition = definition.func
    definition = inspect.unwrap(definition)
    is_named = inspect.isroutine(definition) or inspect.isclass(definition)
    return definition if is_named else type(definition)


def get_module_globals(target: PortTarget) -> dict[str, Any]:
    module = sys.modules.get(getattr(get_definition(target), "__module__", ""))
    return vars(module) if module else {}


def _read_signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (ValueError, TypeError):
        return None


def get_named_parameters(signature: inspect.Signature | None) -> list[inspect.Parameter]:
    parameters = signature.parameters.values() if signature else ()
    return [each for each in parameters if each.kind not in _VARIADIC_KINDS]


def get_call_signature(target: PortTarget) -> inspect.Signature | None:
    """The parameters of a call, without `self`. None if the function does not publish them."""
    candidates: list[Any]
    if isinstance(target, PortClass):
        owner = _get_class(target.constructor)
        names = (target.method_name, *_LAYER_METHOD_NAMES)
        candidates = [partial(getattr(owner, name), None) for name in names if hasattr(owner, name)]
    else:
        candidates = [target, *(getattr(target, name, None) for name in _LAYER_METHOD_NAMES)]
    signatures = [_read_signature(candidate) for candidate in candidates]
    return next(filter(get_named_parameters, signatures), signatures[0])


def get_constructor_signature(target: PortTarget) -> inspect.Signature | None:
    return _read_signature(target.constructor) if isinstance(target, PortClass) else None


def format_signature(name: str, target: PortTarget) -> str:
    """Such as `Solver(eps, max_iter=100)(x, y)`, without annotations."""

    def format_parameters(signature: inspect.Signature | None) -> str:
        if signature is None:
            return "(...)"
        plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        return str(inspect.Signature(plain))

    call = format_parameters(get_call_signature(target))
    if not isinstance(target, PortClass):
        return name + call
    class_name = getattr(_get_class(target.constructor), "__name__", name)
    method = "" if target.method_name == "__call__" else f".{target.method_name}"
    return class_name + format_parameters(get_constructor_signature(target)) + method + call
