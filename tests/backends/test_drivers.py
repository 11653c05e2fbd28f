"""`Driver.wait` calls the framework's device-wide synchronisation. These tests need no GPU."""

import sys
from unittest.mock import Mock

import pytest

from sinkspec.backends.registry import load_driver


@pytest.mark.parametrize(
    ("framework", "function_path"),
    [
        ("numpy", "cupy.cuda.runtime.deviceSynchronize"),
        ("torch", "torch.cuda.synchronize"),
        ("tensorflow", "tensorflow.test.experimental.sync_devices"),
    ],
)
def test_wait_synchronises_whole_gpu(monkeypatch, framework, function_path):
    driver, synchronize = load_driver(framework), Mock()
    monkeypatch.setitem(sys.modules, "cupy", Mock())
    monkeypatch.setattr(function_path, synchronize)
    driver.wait((), "cpu")
    synchronize.assert_not_called()
    driver.wait((), "cuda")  # no output, as if the work were on another stream
    synchronize.assert_called_once_with()


def test_jax_wait_blocks_on_every_nested_output():
    first, second = (Mock(spec=["block_until_ready"]) for _ in range(2))
    load_driver("jax").wait((first, (second,)), "cuda")
    first.block_until_ready.assert_called_once_with()
    second.block_until_ready.assert_called_once_with()
