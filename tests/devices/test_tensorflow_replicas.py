"""TensorFlow under `tf.distribute`, and the graph that it would run on a GPU."""

import pytest


@pytest.fixture(scope="module")
def replica_report(run_scripts):
    return run_scripts(("two_replicas.py",), CUDA_VISIBLE_DEVICES="")[0]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_replica_gradient_matches_single_device(replica_report, mode):
    assert replica_report["errors"][mode] < 1e-7  # the solves stop at 1e-9


def test_gpu_products_avoid_tf32(replica_report):
    assert replica_report["tf32"]
    assert replica_report["products"] == {"cpu": ["float32"], "gpu": ["float64"]}
