import subprocess
import sys

import numpy as np
import pytest

from sinkspec.asv_benches.measurement.memory import measure_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


def test_memory_includes_freed_temporaries():
    def sum_temporary():
        return np.ones(2_000_000).sum()

    sum_temporary()
    assert measure_memory(sum_temporary, "numpy") == pytest.approx(16e6, rel=0.1)


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_memory_of_tensorflow_with_and_without_pool(onednn, monkeypatch):
    script = (
        "import tensorflow as tf; from sinkspec.asv_benches.measurement import memory;"
        "x = tf.ones(2**22); x + x; print(memory.measure_memory(lambda: x + x, 'tensorflow'))"
    )
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
    byte_count = int(subprocess.check_output([sys.executable, "-c", script], timeout=300))
    assert byte_count == pytest.approx(2**24, rel=0.1)
