"""The asv suites, called as asv calls them."""

import json

from sinkspec.asv_benches.suites import ops


def test_series_keys_match_version_0_2_0(extract_released_file):
    """asv continues a series only if these are unchanged."""
    released = json.loads(extract_released_file("asv_benchmarks.json").read_text())
    del released["version"]
    assert len(released) == 12
    for name, expected in released.items():
        _, class_name, method_name = name.split(".")
        suite = getattr(ops, class_name)
        assert getattr(suite, method_name).unit == expected["unit"]
        assert suite.version == expected["version"]
        assert list(suite.param_names) == expected["param_names"]
        for values, expected_values in zip(suite.params, expected["params"], strict=True):
            assert set(map(repr, values)) >= set(expected_values)


def test_every_operation_is_measured(tmp_path):
    suite, (workloads, _) = ops.Operations(), ops.Operations.params
    for workload in workloads:
        suite.setup(str(tmp_path), workload, "numpy native eager")
        assert len(suite.track_time()["samples"]) >= 3
        assert len(suite.track_time_with_gradient()["samples"]) >= 3
        assert suite.track_error() <= 1
        assert suite.track_gradient_error() <= 1
    suite.setup(str(tmp_path), "sinkhorn", "numpy native eager")
    assert suite.track_iterations() > 1
