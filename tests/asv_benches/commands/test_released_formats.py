"""Files that version 0.2.0 wrote are read without loss, and shown."""

import json

import pytest

from sinkspec.asv_benches.commands.bench import results as bench_results
from sinkspec.asv_benches.commands.gate import results as gate_results
from sinkspec.asv_benches.commands.gate.summary import format_markdown
from sinkspec.asv_benches.commands.recommend import results as recommend_results
from sinkspec.cli.bench_output import print_recommendation
from sinkspec.report import plan_results

FORMATS = {
    "bench.json": bench_results.FORMAT,
    "gate.json": gate_results.FORMAT,
    "plans.json": plan_results.FORMAT,
    "recommend.json": recommend_results.FORMAT,
}


def assert_contains(actual, expected):
    """`actual` may have further keys, with empty values."""
    if isinstance(expected, dict):
        assert not any(actual[key] for key in actual.keys() - expected.keys())
        for key, member in expected.items():
            assert_contains(actual[key], member)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", FORMATS)
def test_every_stored_value_is_read(extract_released_file, name):
    path = extract_released_file(name)
    stored = json.loads(path.read_text())
    encoded = FORMATS[name].encode_record(FORMATS[name].read_record(path))
    assert_contains(encoded | {"version": stored["version"]}, stored)


def test_report_shows_bench_and_plans(cli, extract_released_file, tmp_path):
    bench_path, plans_path = map(extract_released_file, ("bench.json", "plans.json"))
    result = cli("report", bench_path, plans_path, "--out", tmp_path)
    html, stored = (tmp_path / "index.html").read_text(), json.loads(bench_path.read_text())
    assert result.exit_code == 0
    assert "Recommended: numpy 11.6 us" in result.words
    assert all(entry["name"] in html for entry in stored["rows"][0]["entries"])
    assert all(f"<td>{target['what']}</td>" in html for target in stored["targets"])
    assert html.count('r="4"><title>sinkspec auto') == len(stored["curves"])
    assert html.count('aria-label="The plan at eps') == 3
    assert html.count('aria-label="The patches of prompt') == 4
    assert "photograph (astronaut)" in html
    assert "The prompts are not text" in html


def test_gate_summary_is_reproduced(extract_released_file, released_directory):
    results = gate_results.FORMAT.read_record(extract_released_file("gate.json"))
    assert format_markdown(results) == (released_directory / "gate.md").read_text()


def test_recommendation_is_printed(extract_released_file, capsys):
    results = recommend_results.FORMAT.read_record(extract_released_file("recommend.json"))
    print_recommendation(results)
    printed = capsys.readouterr().out
    assert "Fastest: sinkspec fused (numpy, eager) on cpu" in printed
    assert results.snippet in printed
