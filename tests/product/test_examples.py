import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs an example in an empty directory, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    return lambda name: runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_three_frameworks_train_the_same_head(run_example):
    example = run_example("plot_head.py")
    assert example["gap"] < 1e-4
    assert [curve[-1] < curve[0] / 10 for curve in example["curves"].values()] == [True] * 3
    assert (example["before"], example["after"]) == (7, 8)
    assert plt.imread("plot_head.png").std() > 0


def test_triplet_network_learns_digits(run_example):
    example = run_example("triplet_digits.py")
    assert example["before"] < 0.5 < 0.9 < example["after"]
    assert plt.imread("triplet_digits.png").std() > 0


def test_loss_trains_through_transport_costs(run_example, capsys):
    before, *_, after = run_example("triplet_of_sets.py")["accuracies"]
    assert 1 - after < (1 - before) / 2
    assert f"{after:.1%}" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("function", "status", "expected_text"),
    [("faulty", 1, "Likely cause: eps is 2× the one given"), ("fixed", 0, "conforms")],
)
def test_example_port_diagnosis(cli, function, status, expected_text, tmp_path):
    port = ["--impl", f"{EXAMPLES}/port.py:{function}", "--op", "sinkhorn", "--framework", "torch"]
    result = cli("check", *port, "--save", tmp_path)
    assert result.exit_code == status
    assert expected_text in result.stdout
