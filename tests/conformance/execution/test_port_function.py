import sys

import numpy as np
import pytest

from sinkspec.backends.registry import load_driver
from sinkspec.conformance.errors import PortImportError, PortNotFoundError
from sinkspec.conformance.execution.port_function import BatchSupport, PortFunction
from sinkspec.conformance.execution.port_loading import load_function
from sinkspec.conformance.storage.convention import Convention, Returns


@pytest.mark.parametrize(
    ("source", "error_type"),
    [
        ("absent.py:solve", PortNotFoundError),
        ("absent_module:solve", PortNotFoundError),
        ("json:solve", PortNotFoundError),
        ("lacks_dependency:solve", PortImportError),
    ],
)
def test_absent_port_differs_from_failed_import(tmp_path, monkeypatch, source, error_type):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "lacks_dependency.py").write_text("import absent_module")
    with pytest.raises(error_type):
        load_function(source)


@pytest.mark.parametrize(
    ("subscripts", "expected"),
    [
        ("md,nd->mn", BatchSupport(single=True, batched=False)),
        ("bmd,bnd->bmn", BatchSupport(single=False, batched=True)),
        ("...md,...nd->...mn", BatchSupport(single=True, batched=True)),
    ],
)
def test_detect_batch_support(subscripts, expected):
    port = PortFunction(lambda f, g: np.einsum(subscripts, f, g), "cosine_cost")
    assert port.detect_batch_support(load_driver("numpy"), "float32", "cpu") == expected


def test_conversions_give_the_same_result_under_torch_compile():
    import torch

    returns = Returns(outputs="log_plan", scale="rows", transposed=True)
    convention = Convention(op="sinkhorn", arguments={"0": "logits"}, returns=returns)
    port = PortFunction(lambda x: x.log_softmax(-1).mT, "sinkhorn", convention, "torch")
    call_port, arrays = port.bind_function(0.5), {"cost": torch.rand(2, 3)}

    @torch.compile(fullgraph=True, backend="eager")
    def compute_outputs(arrays):
        return port.convert_outputs(call_port(port.convert_arrays(arrays, 0.5)), arrays, 0.5)

    expected = {"plan": (-arrays["cost"] / 0.5).softmax(-1) / 2}
    torch.testing.assert_close(compute_outputs(arrays), expected)
