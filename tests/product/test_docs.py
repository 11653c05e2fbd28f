"""Runs the Python blocks of the manual and the examples in docstrings, and follows the links.

The blocks of one page share their variables. A block after `<!-- not run -->` is only compiled,
and one that starts with `# file: NAME` is saved under that name.
"""

import doctest
import importlib
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = {"frontend": "sinkspec"} | {
    name: f"sinkspec.{name}" for name in ("spec", "backends", "conformance", "asv_benches")
}


def parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def find_python_blocks(page):
    parsed = parse_tokens(page)
    return [
        (token, previous.content.strip() != "<!-- not run -->")
        for previous, token in pairwise(parsed)
        if token.type == "fence" and token.info == "python"
    ]


def find_modules_with_examples():
    for directory, package in PACKAGES.items():
        for path in sorted((ROOT / directory).rglob("*.py")):
            if re.search(r"^\s*>>> ", path.read_text("utf-8"), re.MULTILINE):
                parts = path.relative_to(ROOT / directory).with_suffix("").parts
                yield ".".join([package, *parts]).removesuffix(".__init__")


@pytest.mark.parametrize("page", [*filter(find_python_blocks, PAGES)], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path):
    program = ""
    for block, runs in find_python_blocks(page):
        compile(block.content, page, "exec")
        if name := re.match(r"# file: (\S+)", block.content):
            (tmp_path / name[1]).write_text(block.content, "utf-8")
        elif runs:  # on its own line of the page, for the traceback
            program += "\n" * (block.map[0] + 1 - program.count("\n")) + block.content
    # In a process of its own, since POT changes TensorFlow's behaviour for good.
    (tmp_path / "page.py").write_text(program, "utf-8")
    completed = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    assert "ConvergenceWarning:" not in completed.stderr


@pytest.mark.parametrize("module", list(find_modules_with_examples()))
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted
    assert not results.failed


def list_anchors(page):
    parsed = parse_tokens(page)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    inline = [child for token in parse_tokens(page) for child in token.children or []]
    links = [link for token in inline if (link := token.attrGet("href") or token.attrGet("src"))]
    broken = []
    for link in (link for link in links if "://" not in link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(link)
    assert not broken
