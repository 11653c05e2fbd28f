"""The Python code that calls a recommended implementation."""

from sinkspec.asv_benches.measurement.results import Measurement
from sinkspec.asv_benches.measurement.task import Task

_IMPORTS = {"numpy": "numpy as np", "tensorflow": "tensorflow as tf"}
_CONVERSIONS = {
    ("numpy", "cpu"): "np.asarray({})",
    ("numpy", "cuda"): "cupy.asarray({})",
    ("torch", "cpu"): "torch.as_tensor({})",
    ("torch", "cuda"): 'torch.as_tensor({}, device="cuda")',
    ("jax", "cpu"): 'jax.device_put({}, jax.devices("cpu")[0])',
    ("jax", "cuda"): 'jax.device_put({}, jax.devices("cuda")[0])',
    ("tensorflow", "cpu"): "tf.convert_to_tensor({})",
    ("tensorflow", "cuda"): "tf.convert_to_tensor({})",
}
_DECORATORS = {
    ("torch", "compiled"): "@torch.compile(fullgraph=True)",
    ("jax", "compiled"): "@jax.jit",
    ("tensorflow", "graph"): "@tf.function",
    ("tensorflow", "compiled"): "@tf.function(jit_compile=True)",
}


def build_snippet(task: Task, measurement: Measurement) -> str:
    """The code starts from NumPy arrays that are named as the operation's parameters."""
    backend, device, names = measurement.backend, measurement.device or "cpu", task.named_arrays
    options = task.options | {"engine": measurement.variant}
    arguments = [f"{name}={name}" if name in task.weights else name for name in names]
    arguments += [f"{key}={value!r}".replace("'", '"') for key, value in options.items()]
    uses_vjp = task.backward and backend == "numpy"
    function = f"{task.op}_vjp" if uses_vjp else f"sinkspec.{task.op}"
    module = "cupy" if (backend, device) == ("numpy", "cuda") else _IMPORTS.get(backend, backend)
    lines = [
        f"import {module}",
        f"from sinkspec.backends.numpy import {function}" if uses_vjp else "import sinkspec",
        "",
    ]
    if backend == "jax" and task.dtype == "float64":
        lines += ['jax.config.update("jax_enable_x64", True)', ""]
    call = f"{function}({', '.join(arguments)})"
    if decorator := _DECORATORS.get((backend, measurement.mode)):
        wrapper_call = f"run({', '.join(names)})"
        lines += [decorator, f"def {wrapper_call}:", f"    return {call}", ""]
        call = wrapper_call
    conversion = _CONVERSIONS.get((backend, device), "{}")
    lines += [f"{name} = {conversion.format(name)}" for name in names]
    if not uses_vjp:
        return "\n".join([*lines, f"result = {call}"])
    cotangent = "transport_cost=1.0" if task.signature.is_transport else "1.0"
    gradient_call = f"pullback({'' if task.is_reduced else cotangent})"
    return "\n".join([*lines, f"result, pullback = {call}", f"gradients = {gradient_call}"])
