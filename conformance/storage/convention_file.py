"""The TOML format `sinkspec-convention`, which `identify` writes and people edit."""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from sinkspec.conformance.storage.codec import DecodeError, decode_value, encode_value
from sinkspec.conformance.storage.convention import Convention, ConventionError
from sinkspec.conformance.storage.files import StorageError, read_text
from sinkspec.conformance.storage.formats import Format, JsonObject

CONVENTION_FORMAT = Format("sinkspec-convention", 1, Convention)
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_DEFAULTS = Convention(op="sinkhorn")


def parse_toml(text: str, origin: object) -> JsonObject:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{origin} is not valid TOML: {error}") from None


def read_convention(path: Path) -> Convention:
    content = parse_toml(read_text(path), path)
    CONVENTION_FORMAT.validate_header(content, path)
    del content["format"], content["version"]
    try:
        return decode_convention(content)
    except ConventionError as error:
        raise ConventionError(f"{path}: {error}") from None


def decode_convention(content: JsonObject) -> Convention:
    """People write conventions, so unknown keys are errors, unlike in the other formats."""
    require_known_keys(content)
    return decode_table(content, Convention)


def decode_table(table: Any, record_type: Any, key: str = "") -> Any:
    try:
        return decode_value(table, record_type, key)
    except DecodeError as error:
        message = str(error).replace(" or null", "").replace("an object", "a table")
        raise ConventionError(message) from None


def require_known_keys(table: JsonObject, record: Any = _DEFAULTS, prefix: str = "") -> None:
    names = [field.name for field in fields(record)]
    for key, value in table.items():
        if key not in names:
            raise ConventionError(
                f"unknown key {prefix}{key} = {json.dumps(value, default=str)[:40]}; "
                f"the keys are {', '.join(prefix + name for name in names)}"
            )
        if is_dataclass(member := getattr(record, key)) and isinstance(value, dict):
            require_known_keys(value, member, f"{prefix}{key}.")


def _format_value(value: Any) -> str:
    """JSON's scalars and arrays are valid TOML, except for an unescaped DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _format_table(table: JsonObject, defaults: JsonObject, name: str = "") -> Iterator[str]:
    changed = {key: value for key, value in table.items() if value != defaults.get(key)}
    values = {key: value for key, value in changed.items() if not isinstance(value, dict)}
    if name and values:
        yield from ("", f"[{name}]")
    for key, value in values.items():
        yield f"{key if _BARE_KEY.fullmatch(key) else _format_value(key)} = {_format_value(value)}"
    for key, value in changed.items():
        if key not in values:
            yield from _format_table(value, defaults.get(key, {}), f"{name}.{key}".lstrip("."))


def format_convention(convention: Convention, comments: Sequence[str] = ()) -> str:
    """The file's text. It omits every key that has its default value."""
    defaults = encode_value(_DEFAULTS) | {"op": None}
    if convention.iteration.sweeps:  # the order matters, so a reader should see it
        del defaults["iteration"]["first"]
    printable = ["".join(c if c.isprintable() else "?" for c in line) for line in comments]
    lines = _format_table(CONVENTION_FORMAT.encode_record(convention), defaults)
    return "\n".join([*(f"# {line}" for line in printable), *lines, ""])
