"""Files that version 0.2.0 wrote open without loss. data/version_0_2_0/README.md lists them."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from sinkspec.conformance.storage.check_results import CHECK_FORMAT
from sinkspec.conformance.storage.comparison_results import COMPARISON_FORMAT
from sinkspec.conformance.storage.fuzz_results import FUZZ_FORMAT

DATA_DIRECTORY = Path(__file__).parent / "data" / "version_0_2_0"
PORT = ("--impl", "port.py:double_eps", "--op", "sinkhorn", "--framework", "numpy")


@pytest.fixture(autouse=True)
def copy_released_files(tmp_path):
    shutil.copytree(DATA_DIRECTORY, tmp_path, dirs_exist_ok=True)


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


@pytest.mark.parametrize(
    ("name", "file_format"),
    [
        ("port_check.json", CHECK_FORMAT),
        ("backend_check.json", CHECK_FORMAT),
        ("comparison.json", COMPARISON_FORMAT),
        ("fuzz.json", FUZZ_FORMAT),
    ],
)
def test_record_keeps_every_stored_value(name, file_format):
    path = DATA_DIRECTORY / name
    assert file_format.encode_record(file_format.read_record(path)) == read_json(path)


def test_report_opens_check_results(run_command):
    result = run_command("report", "port_check.json", "backend_check.json", "--out", "report")
    assert result.exit_code != 2, result.output
    page = Path("report/index.html").read_text("utf-8")
    for text in ("port.py:double_eps", "eps is 2× the one given", "nan-neighbour"):
        assert text in page


def test_known_failures_give_released_outcomes(run_command):
    options = ("--case", "wide", "--known-failures", "known_failures.toml", "--json", "new.json")
    run_command("check", *PORT, *options)
    keys = ("subject", "case", "dtype", "aspect", "outcome", "faults", "causes", "admitted")
    actual, expected = (
        [[test[key] for key in keys] for test in read_json(name)["verdicts"]]
        for name in ("new.json", "port_check.json")
    )
    assert actual == expected
    assert [test["outcome"] for test in read_json("new.json")["verdicts"]] == [
        "known failure",
        "fail",
    ]


def test_stored_command_replays_failing_input(run_command):
    _, *arguments = shlex.split(read_json("port_check.json")["subjects"][0]["replay"])
    result = run_command(*arguments)
    assert result.exit_code == 1
    assert "Likely cause: eps is 2× the one given" in result.output


def test_vectors_accept_their_expected_outputs(run_command):
    shutil.copytree("vectors", "outputs")
    for path in list(Path("outputs").rglob("expected_*.npy")):
        path.rename(path.with_name(path.name.removeprefix("expected_")))
    result = run_command("vectors", "judge", "vectors", "outputs", "--json", "r.json")
    assert result.exit_code == 0
    assert read_json("r.json")["subjects"][0]["counts"] == {"pass": 4}
