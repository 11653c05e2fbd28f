"""Markdown output in which users' text is never interpreted as markup."""

import re
from collections.abc import Sequence

# An underscore inside a word and a colon at the end of one are not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)")


def escape_text(text: str) -> str:
    """Escapes markup, and joins the lines into one."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    header, *body = (f"| {' | '.join(map(escape_text, row))} |\n" for row in rows)
    return header + "|---" * len(rows[0]) + "|\n" + "".join(body)
