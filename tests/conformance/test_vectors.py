import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sinkspec.conformance.storage.vector_files import read_array


def test_judge_checks_directory_of_outputs(run_command):
    assert run_command("vectors", "export", "in", "--dtype", "float64").exit_code == 0
    for entry in json.loads(Path("in/manifest.json").read_text())["cases"]:
        Path("out", entry["folder"]).mkdir(parents=True)
        for path in Path("in", entry["folder"]).glob("expected_*.npy"):
            name = path.name.removeprefix("expected_")
            # As a column-major, big-endian program would write it.
            np.save(Path("out", entry["folder"], name), np.load(path).astype(">f8", order="F"))
    assert run_command("vectors", "judge", "in", "out").exit_code == 0

    square, batch = Path("out/sinkhorn/square/float64"), Path("out/sinkhorn/batch/float64")
    np.save(square / "plan.npy", np.load(square / "plan.npy").T)
    np.save(batch / "grad_cost.npy", 2 * np.load(batch / "grad_cost.npy"))
    shutil.rmtree("out/sinkhorn/wide")
    truncated = Path("out/sinkhorn/sharp/float64/plan.npy")
    truncated.write_bytes(truncated.read_bytes()[:200])
    np.save("out/sinkhorn/uneven/float64/plan.npy", np.array([None]))
    result = run_command("vectors", "judge", "in", "out")
    assert (result.exit_code, result.output.count("FAIL")) == (1, 5)
    for message in ("is transposed", "twice the true one", "No such file", "not a complete"):
        assert message in result.output


@pytest.mark.parametrize(
    ("version", "message"),
    [("0.9", "No such file"), ("99", "upgrade sinkspec"), ("new", "spec must be a version")],
)
def test_only_earlier_spec_versions_open(run_command, version, message):
    run_command("vectors", "export", "in", "--case", "pairs")
    manifest = Path("in/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"spec": version}))
    assert message in run_command("vectors", "judge", "in", ".").output


def test_invalid_case_name_in_manifest_is_rejected(run_command, assert_rejected):
    run_command("vectors", "export", "in", "--case", "pairs")
    manifest = Path("in/manifest.json")
    manifest.write_text(manifest.read_text().replace("/pairs", "/.."))
    assert_rejected(["vectors", "judge", "in", "."], "cases[0].case must be a case name")


def test_export_keeps_foreign_manifest(assert_rejected):
    Path("manifest.json").write_text('{"name": "my app"}')
    assert_rejected(["vectors", "export", "."], "is not a sinkspec file")
    assert [path.name for path in Path().iterdir()] == ["manifest.json"]


def test_documented_program_conforms_on_json_vectors(run_command):
    page = (Path(__file__).parents[2] / "docs/test-vectors.md").read_text("utf-8")
    options = ("--op", "sinkhorn", "--dtype", "float64", "--format", "json")
    assert run_command("vectors", "export", "vectors", *options).exit_code == 0
    assert not list(Path("vectors").rglob("*.npy"))
    exec(page.split("```python")[1].split("```")[0], {})
    assert run_command("vectors", "judge", "vectors", "answers").exit_code == 0

    Path("answers/sinkhorn/wide/float64/plan.json").write_text("[[0.5, 0.5], [0.5]]")
    Path("answers/sinkhorn/square/float64/plan.json").unlink()
    np.save("answers/sinkhorn/sharp/float64/plan.npy", np.zeros(1))
    result = run_command("vectors", "judge", "vectors", "answers")
    assert (result.exit_code, result.output.count("FAIL")) == (1, 3)
    for message in ("array[1] must be an array", "plan.json: No such file", "exist; remove one"):
        assert message in result.output


def test_json_and_npy_vectors_hold_same_arrays(run_command):
    cases = [f"--case={x}" for x in ("padding-nan", "forbidden", "integer-cost", "empty*", "half")]
    for array_format in ("npy", "json"):
        run_command(
            "vectors",
            "export",
            array_format,
            "--level=full",
            "--batched",
            *cases,
            "--format",
            array_format,
        )
    paths = [path.relative_to("npy") for path in Path("npy").rglob("*.npy")]
    assert paths
    for path in paths:
        actual = read_array("json" / path.with_suffix(".json"))
        np.testing.assert_array_equal(actual, np.load("npy" / path), strict=True)


def test_unknown_format_is_rejected(assert_rejected):
    assert_rejected(["vectors", "export", "out", "--format", "csv"], "format must be one of")
