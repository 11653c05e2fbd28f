"""The architecture page matches the code."""

import pkgutil
import re
import sys
from pathlib import Path

import torch

import sinkspec

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")


def test_call_follows_documented_steps():
    names = re.findall(r"^\| \d+ \| `(\S+)` \|", PAGE, re.MULTILINE)
    qualified = [
        name if name.startswith("sinkspec.") else f"sinkspec.backends.{name}" for name in names
    ]
    steps = {pkgutil.resolve_name(name).__code__: name for name in qualified}
    visited = []

    def record_call(frame, event, argument):
        if event == "call" and frame.f_code in steps:
            visited.append(steps[frame.f_code])

    def run_step():
        cost = torch.linspace(0, 0.1, 12).reshape(3, 4).square().requires_grad_()
        sinkspec.sinkhorn(cost, eps=0.1).transport_cost.sum().backward()

    run_step()  # compiling under a profiler would be slow
    sys.setprofile(record_call)
    try:
        run_step()
    finally:
        sys.setprofile(None)
    assert 0 < len(qualified) <= 10
    assert list(dict.fromkeys(visited)) == qualified


def test_documented_paths_exist():
    sources = [
        path.relative_to(ROOT).as_posix()
        for package in ("spec", "backends", "conformance", "asv_benches", "frontend", "tests")
        for path in (ROOT / package).rglob("*.py")
    ]
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", PAGE)
    assert paths
    assert [path for path in paths if not any(f"/{path}" in f"/{x}" for x in sources)] == []
