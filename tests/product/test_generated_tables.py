import runpy
from pathlib import Path

GENERATOR_PATH = Path(__file__).parents[2] / "docs" / "generate_tables.py"


def test_pages_match_saved_results():
    generator = runpy.run_path(str(GENERATOR_PATH))
    expected_pages = generator["render_pages"](generator["load_table_modules"]())
    stale = [page.name for page, text in expected_pages.items() if page.read_text("utf-8") != text]
    assert not stale, "run: python docs/generate_tables.py"
