"""One real run on NumPy and one faulty port supply the JSON that the other tests edit."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from sinkspec.asv_benches.commands.bench.results import FORMAT as BENCH_FORMAT
from sinkspec.cli.checking import print_summary
from sinkspec.conformance.storage.check_results import CHECK_FORMAT
from sinkspec.conformance.storage.files import StorageError
from sinkspec.report import charts, sources, summary
from sinkspec.report.page import render_page

SINKSPEC = Path(sys.executable).with_name("sinkspec")
MARKUP = "<img src=x onerror=alert(1)>\"'&[bold]"


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def group_contents(*contents):
    formats = {each.name: each for each in (CHECK_FORMAT, BENCH_FORMAT)}
    records = [formats[each["format"]].decode_record(each, Path()) for each in contents]
    return sources.group_by_machine(records)


def summarize_contents(*contents):
    (machine,) = group_contents(*contents)
    return summary.summarize_machine(machine)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The output directory of a finished run, and what the command printed."""
    directory = tmp_path_factory.mktemp("run")
    command = [SINKSPEC, "report", "--backend", "numpy"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}  # the summary must survive any pipe
    completed = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return SimpleNamespace(directory=directory / "report", stdout=completed.stdout)


@pytest.fixture
def check_json(finished_run):
    return json.loads((finished_run.directory / "check.json").read_text())


@pytest.fixture
def bench_json(finished_run):
    return json.loads((finished_run.directory / "bench.json").read_text())


@pytest.fixture(scope="module")
def failed_check(cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("port")
    port = directory / "<b>port.py"
    # A port that raises on every input cannot be checked at all.
    body = f"if x.size > 3:\n        raise ValueError({MARKUP!r})\n    return x.sum()"
    port.write_text(f"def loss(x, y):\n    {body}\n")
    options = "--op", "distance_ratio_loss", "--framework", "numpy", "--save", directory
    result = cli("check", "--impl", f"{port}:loss", *options, "--json", directory / "port.json")
    assert result.exit_code == 1
    return directory / "port.json"


def test_run_checks_times_and_saves(finished_run, check_json):
    directory, printed = finished_run.directory, finished_run.stdout
    names = {path.name for path in directory.iterdir()}
    assert names == {"index.html", "check.json", "bench.json", "plans.json"}
    assert "numpy conforms" in printed
    assert "Recommended: numpy" in printed
    sharp = [
        v["outcome"] for v in check_json["verdicts"] if v["case"].endswith("colours-sharp-large")
    ]
    assert set(sharp) == {"pass"}


def test_saved_results_rebuild_the_same_page(cli, finished_run, tmp_path):
    files = [
        finished_run.directory / f"{name}.json" for name in ("check", "bench", "plans", "check")
    ]
    assert cli("report", *files, "--out", tmp_path).exit_code == 0
    assert (tmp_path / "index.html").read_bytes() == (
        finished_run.directory / "index.html"
    ).read_bytes()


def test_interrupted_run_keeps_partial_and_earlier_results(cli, finished_run, tmp_path):
    earlier = {path.name: path.read_bytes() for path in finished_run.directory.iterdir()}
    out = shutil.copytree(finished_run.directory, tmp_path / "report")
    command = [SINKSPEC, "report", "--backend", "numpy", "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not list(out.glob("unfinished-*/*.json")) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]
    (staging_directory,) = out.glob("unfinished-*")
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert stderr.endswith("Interrupted.\n")
    assert f"sinkspec report {staging_directory}" in stderr
    assert {name: (out / name).read_bytes() for name in earlier} == earlier
    assert "Wrote" in cli("report", staging_directory, "--out", staging_directory).output


def test_closed_stdout_exits_141(finished_run, tmp_path):
    command = [SINKSPEC, "report", finished_run.directory, "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
    assert (tmp_path / "index.html").exists()


def test_machines_with_equal_names_stay_separate(bench_json):
    other = json.loads(json.dumps(bench_json))
    other["machine"]["cores"] += 1
    for entry in other["rows"][0]["entries"]:
        entry["seconds"] = entry["seconds"] and [50.0] * 3
    machines = group_contents(bench_json, other)
    assert len({machine.label for machine in machines}) == 2
    first, second = (
        summary.summarize_machine(machine).recommendations[0].time for machine in machines
    )
    assert first == summarize_contents(bench_json).recommendations[0].time != second == "50.0 s"


@pytest.mark.parametrize(
    ("slowdown", "choice"), [(1.02, "tie: numpy, jax"), (2, "numpy"), (0.5, "jax")]
)
def test_recommendation_is_fastest_or_tie(bench_json, slowdown, choice):
    row = bench_json["rows"][0]
    default_call = next(entry for entry in row["entries"] if entry["variant"] == "auto")
    row["entries"] = [
        default_call | {"backend": name, "samples": [seconds] * 5, "seconds": [seconds] * 3}
        for name, seconds in (("numpy", 1.0), ("jax", slowdown))
    ]
    assert summarize_contents(bench_json).recommendations[0].choice == choice


@pytest.mark.parametrize(
    ("outcome", "overall"), [("does not conform", "fail"), ("unfinished", "not run")]
)
def test_failing_or_unfinished_backend_is_not_recommended(check_json, bench_json, outcome, overall):
    check_json["subjects"][0]["outcome"], check_json["complete"] = outcome, outcome != "unfinished"
    result = summarize_contents(check_json, bench_json)
    assert result.outcome == overall
    assert {recommendation.choice for recommendation in result.recommendations} == {"none"}


def test_outcome_without_check_and_with_wrong_timed_call(check_json, bench_json):
    assert summarize_contents(bench_json).outcome == "not run"
    bench_json["rows"][0]["entries"][0] |= {"status": "wrong", "samples": [], "seconds": None}
    assert summarize_contents(check_json, bench_json).outcome == "fail"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 99}, "upgrade sinkspec"),
        ({"format": "other"}, "has format 'other'"),
        ({"verdicts": [{}]}, "verdicts[0].subject is missing"),
        ({"machine": None}, "machine must be an object, not null"),
        ({"subjects": 3}, "subjects must be an array, not 3"),
    ],
)
def test_invalid_file_is_named_and_old_page_is_kept(
    cli, finished_run, check_json, tmp_path, change, cause
):
    (tmp_path / "index.html").write_text("earlier")
    result = cli(
        "report",
        finished_run.directory,
        write_json(tmp_path / "bad.json", check_json | change),
        "--out",
        tmp_path,
    )
    assert result.exit_code == 2
    assert "bad.json" in result.stderr
    assert cause in result.stderr
    assert (tmp_path / "index.html").read_text() == "earlier"


@pytest.mark.parametrize("key", ["smallest", "replay", "reason", "unsaved", "device"])
def test_null_optional_implementation_field_is_ignored(cli, failed_check, tmp_path, key):
    content = json.loads(failed_check.read_text())
    content["subjects"][0][key] = None
    result = cli("report", write_json(tmp_path / "null.json", content), "--out", tmp_path)
    assert result.exit_code == 1
    assert "Wrote" in result.stdout
    assert "None" not in result.stdout + (tmp_path / "index.html").read_text().replace(
        "None was", ""
    )


def test_non_finite_values_render(cli, finished_run, check_json, bench_json, tmp_path):
    plans = json.loads((finished_run.directory / "plans.json").read_text())
    plans["images"][0] |= {"ratio": None, "plan": [[None] * 4] * 49}
    check_json["machine"]["cores"] = check_json["verdicts"][0]["ratio"] = None
    check_json["agreement"][0]["difference"] = None
    entry = bench_json["rows"][0]["entries"][0]
    entry["error"] = entry["first_call"] = None
    entry["leads"]["all"]["ratio"] = bench_json["targets"][0]["measured"] = [None] * 3
    files = [
        write_json(tmp_path / f"{i}.json", each)
        for i, each in enumerate((check_json, bench_json, plans))
    ]
    assert cli("report", *files, "--out", tmp_path).exit_code == 0
    html = (tmp_path / "index.html").read_text()
    assert "None" not in html
    assert ">not finite<" in html
    assert ">wrong<" in html


def iterate_members(value):
    """Each `(container, key)` in a JSON value; of an array, only the first item's."""
    keys = (
        list(value) if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    )
    for key in keys:
        yield value, key
        yield from iterate_members(value[key])


def test_null_in_any_field_renders_or_names_the_field(
    finished_run, bench_json, failed_check, tmp_path
):
    check_json = json.loads(failed_check.read_text())
    check_json["verdicts"] = check_json["verdicts"][:1]
    bench_json |= {key: bench_json[key][:1] for key in ("rows", "curves", "targets")}
    plans = json.loads((finished_run.directory / "plans.json").read_text())
    plans |= {key: plans[key][:1] for key in ("images", "sentences")}
    plans["colours"]["plans"] = []
    for content in (check_json, bench_json, plans):
        for container, key in iterate_members(content):
            original, container[key] = container[key], None
            path, message = write_json(tmp_path / "null.json", content), None
            container[key] = original
            try:
                records = sources.read_records([path])
            except StorageError as error:
                message = str(error)
            if message:
                assert str(path) in message
                assert str(key) in message or "array of" in message
            else:
                render_page(records)
                if content is check_json:
                    print_summary(records[path])


def test_plans_use_real_patches_and_text(finished_run):
    plans, html = (
        (finished_run.directory / "plans.json").read_text(),
        (finished_run.directory / "index.html").read_text(),
    )
    images, sentences = (json.loads(plans)[key] for key in ("images", "sentences"))
    assert "<figcaption>a close-up photo of cat.</figcaption>" in html
    assert sum(image["class"] == image["nearest_class"] for image in images) == 7
    assert max(solved["ratio"] for solved in images + sentences) <= 1
    for pair in sentences:
        assert np.shape(pair["plan"]) == (len(pair["rows"]), len(pair["columns"]))
    doctor = sentences[0]["plan"][sentences[0]["rows"].index("doctor")]
    assert sentences[0]["columns"][np.argmax(doctor)] == "physician"


def test_contradictory_fields_are_named(cli, finished_run, failed_check, tmp_path):
    plans = json.loads((finished_run.directory / "plans.json").read_text())
    plans["images"][1]["plan"][5].pop()
    check_json = json.loads(failed_check.read_text()) | {"subjects": []}
    for content, cause in ((plans, "images[1].plan must be"), (check_json, "is not in subjects")):
        result = cli("report", write_json(tmp_path / "bad.json", content), "--out", tmp_path)
        assert result.exit_code == 2
        assert cause in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.json"], "cannot read missing.json"),
        (["."], "contains no JSON"),
        ([".", "--device", "cpu"], "saved results are shown whole"),
        (["--backend", "caffe"], "no backend 'caffe'"),
        (["--device", "abacus"], "abacus"),
        (["--out", f"{__file__}/report"], "cannot write"),
    ],
)
def test_invalid_arguments_exit_2_and_write_no_file(cli, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("report", *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert not list(tmp_path.glob("*/*"))


def test_log_axis_ticks_and_clamping():
    axis = charts.LogAxis.from_values([0.002, 0.3, 4])
    assert [axis.get_position(tick) for tick in axis.get_ticks()] == [0, 25, 50, 75, 100]
    assert axis.get_distinct_positions([0, 0.1, float("inf")]) == [0, 50, 100]


def test_heat_map_orientation_and_zeros():
    assert charts.build_heat_map([[0, 4], [0, 0], [2, 0]]) == {
        1: "M1 0h1v1h-1z",
        0.5: "M0 2h1v1h-1z",
    }


@pytest.fixture(scope="module")
def chromium_browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (chromium := next(found, None)):
        stop_test = pytest.fail if os.environ.get("SINKSPEC_REQUIRE_CHROMIUM") else pytest.skip
        stop_test("This test needs Chromium on PATH: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize("width", [1280, 360])
def test_page_in_chromium(
    cli, chromium_browser, finished_run, bench_json, failed_check, tmp_path, width
):
    bench_json["machine"]["name"] = bench_json["rows"][0]["entries"][0]["name"] = MARKUP
    saved = (
        finished_run.directory,
        failed_check,
        write_json(tmp_path / "elsewhere.json", bench_json),
    )
    result = cli("report", *saved, "--out", tmp_path)
    assert result.exit_code == 1
    assert MARKUP in result.stdout

    page, events = chromium_browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(str(event)))
    address = (tmp_path / "index.html").as_uri()
    page.goto(address)

    assert page.locator("main > section").first.get_attribute("id") == "verdict"
    assert "<b>port.py:loss does not conform" in page.locator(".card h2").first.inner_text()
    assert MARKUP in page.locator(".card").nth(1).inner_text()
    assert MARKUP in page.locator(".comparison .name").all_inner_texts()
    assert page.locator("img, script").count() == 0
    for selector in (
        "#error line.mark",
        "#speed circle",
        "#scaling circle",
        "#plans path",
        "#plans image",
    ):
        box = page.locator(selector).last.bounding_box()
        assert box["height"] > 0
        assert 0 < box["x"] < width

    failure = page.locator(".failure > div").first
    assert not failure.is_visible()
    page.locator(".matrix a").first.click()
    assert MARKUP in failure.inner_text()
    assert "--replay" in failure.locator("pre").first.inner_text()

    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert events == [address]
