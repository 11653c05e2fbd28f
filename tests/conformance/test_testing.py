import subprocess
import sys

KNOWN_FAILURES = """\
format = "sinkspec-known-failures"
version = 1
[[failure]]
case = "*/table"
dtype = "float32"
reason = "we use the mean"
"""
MEAN_CONVENTION = """\
format = "sinkspec-convention"
version = 1
op = "distance_ratio_loss"
framework = "numpy"
reduction = "mean"
"""
USER_TEST_MODULE = """\
import numpy as np
from sinkspec.conformance.testing import conformance_test
def compute_loss(x, y): return np.logaddexp(0, x - y).mean()
test_loss = conformance_test(
    compute_loss, op="distance_ratio_loss", framework="numpy", known_failures="known.toml")
from functools import partial
bound_loss = partial(compute_loss)
test_own_shape = conformance_test(bound_loss, convention="mean.toml", shape="5x3")
"""


def test_conformance_test_runs_in_user_suite_under_xdist(tmp_path):
    (tmp_path / "known.toml").write_text(KNOWN_FAILURES)
    (tmp_path / "mean.toml").write_text(MEAN_CONVENTION)
    (tmp_path / "test_mine.py").write_text(USER_TEST_MODULE)
    command = [sys.executable, "-m", "pytest", "-n", "2"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 5 passed, 1 xfailed" in output
    assert "likely cause: the sum is divided by the element count" in output
