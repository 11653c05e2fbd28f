"""JAX on four host devices gives the results and gradients of one device."""

import pytest


@pytest.fixture(scope="module")
def sharding_report(run_scripts):
    return run_scripts(("four_devices.py",), JAX_PLATFORMS="cpu")[0]


@pytest.mark.parametrize(
    ("name", "shard"),
    [
        ("rows", [4, 6]),
        ("sweeps", [4, 6]),
        ("batch", [2, 2, 5, 3]),
        ("cost", [4, 8, 2]),
        ("triplets", [1, 8]),
        ("loss", []),
    ],
)
def test_result_is_correct_and_sharded(sharding_report, name, shard):
    assert sharding_report[name]["error"] < 1e-7  # the solves stop at 1e-9
    assert sharding_report[name]["shard"] == shard


@pytest.mark.parametrize("name", ["rows", "sweeps", "batch"])
def test_no_device_gathers_the_problem(sharding_report, name):
    assert not sharding_report[name]["gathers"]


def test_result_stays_on_input_device(sharding_report):
    assert sharding_report["placement"]["devices"] == [3, 3]


def test_error_names_both_devices(sharding_report):
    assert all(f"device ids [{k}]" in sharding_report["placement"]["error"] for k in (2, 3))
