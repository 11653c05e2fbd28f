"""Writes the measured tables of the manual and the README from the results in docs/results/.

    python docs/generate_tables.py [NAME=FILE ...]

Each NAME=FILE first saves a compact copy of a command's JSON output as docs/results/NAME.json.

A page marks a table's region with the lines `<!-- table: NAME -->` and `<!-- end table -->`. Each
module in docs/tables/ defines:

    build_tables(results_directory) -> {table name: Markdown}
    COMPACTORS = {result name: function from a JSON file's path to the text to save}
"""

import argparse
import re
import runpy
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).resolve().parent
RESULTS_DIRECTORY = DOCS_DIRECTORY / "results"
_REGION = re.compile(r"^(<!-- table: (\S+) -->\n).*?^(<!-- end table -->)$", re.M | re.S)


def load_table_modules():
    return [runpy.run_path(str(path)) for path in sorted(DOCS_DIRECTORY.glob("tables/*.py"))]


def render_pages(modules):
    """Returns the text that each page has once its table regions are up to date."""
    tables = {}
    for module in modules:
        tables |= module["build_tables"](RESULTS_DIRECTORY)

    def fill_region(match):
        start, name, end = match.groups()
        if name not in tables:
            raise ValueError(f"no module in docs/tables/ builds the table {name!r}")
        return f"{start}\n{tables[name].strip()}\n\n{end}"

    pages = [DOCS_DIRECTORY.parent / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
    return {page: _REGION.sub(fill_region, page.read_text("utf-8")) for page in pages}


def main():
    modules = load_table_modules()
    compactors = {name: f for module in modules for name, f in module["COMPACTORS"].items()}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="*", metavar="NAME=FILE", help=", ".join(compactors))
    for argument in parser.parse_args().results:
        name, _, file = argument.partition("=")
        if name not in compactors or not file:
            parser.error(f"expected NAME=FILE with NAME in {list(compactors)}, got {argument!r}")
        RESULTS_DIRECTORY.mkdir(exist_ok=True)
        (RESULTS_DIRECTORY / f"{name}.json").write_text(compactors[name](Path(file)), "utf-8")
    for page, text in render_pages(modules).items():
        if text != page.read_text("utf-8"):
            page.write_text(text, "utf-8")
            print(f"Updated {page.name}")


if __name__ == "__main__":
    main()
