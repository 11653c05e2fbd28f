"""What the user states with `--declare KEY=VALUE`, which overrides whatever the probes suggest."""

import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.identification.signatures import Parameter
from sinkspec.conformance.selection import require_choice
from sinkspec.conformance.storage.codec import encode_value
from sinkspec.conformance.storage.convention import (
    Constant,
    Convention,
    ConventionError,
    Domain,
    Parameters,
    PositiveNumber,
)
from sinkspec.conformance.storage.convention_file import (
    decode_convention,
    decode_table,
    require_known_keys,
)
from sinkspec.conformance.storage.formats import JsonObject
from sinkspec.conformance.storage.roles import get_argument_roles
from sinkspec.spec.signatures import SIGNATURES

# A parameter's name may itself contain a dot.
_PARAMETER_KEY = re.compile(r"((?:constructor\.)?(?:arguments|constants))\.(.+)")
_OTHER_TABLES = {"arguments": "constants", "constants": "arguments"}


def _parse_value(text: str) -> Any:
    """A TOML value. Any other text is a string, so that a shell needs no nested quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def _merge_tables(base: JsonObject, overrides: JsonObject) -> JsonObject:
    merged = dict(base)
    for key, value in overrides.items():
        is_table = isinstance(value, dict) and isinstance(base.get(key), dict) and key != "outputs"
        merged[key] = _merge_tables(base[key], value) if is_table else value
    for key, other in _OTHER_TABLES.items():
        if isinstance(overrides.get(key), dict) and isinstance(merged.get(other), dict):
            merged[other] = {k: v for k, v in merged[other].items() if k not in overrides[key]}
    return merged


class Declarations:
    def __init__(self, assignments: Sequence[str] = ()) -> None:
        self._values: dict[str, Any] = {}
        self._tables: JsonObject = {}
        for assignment in assignments:
            key, separator, text = (part.strip() for part in assignment.partition("="))
            if not (key and separator):
                raise CannotRunError(f"--declare must be KEY=VALUE, got {assignment!r}")
            self._values[key] = value = _parse_value(text)
            match = _PARAMETER_KEY.fullmatch(key)
            for part in reversed([*match[1].split("."), match[2]] if match else key.split(".")):
                value = {part: value}
            self._tables = _merge_tables(self._tables, value)
        require_known_keys(self._tables)
        # The probes depend on these, so they cannot wait for a complete convention.
        decode_table(self._tables.get("domain", {}), Domain, "domain")
        decode_table(self._tables.get("eps"), PositiveNumber | None, "eps")
        all_roles = [role for each in SIGNATURES.values() for role in get_argument_roles(each)]
        for prefix, table in (
            ("", self._tables),
            ("constructor.", self._tables.get("constructor", {})),
        ):
            for name, role in decode_table(table, Parameters, prefix.rstrip(".")).iterate_roles():
                require_choice(f"{prefix}arguments.{name}", role, sorted(set(all_roles)))

    def get_value(self, key: str) -> Any:
        return self._values.get(key)

    def get_assignment(
        self, parameter: Parameter
    ) -> tuple[str | list[str] | None, Constant | None]:
        """The declared role and the declared constant. Either may be None."""
        role, constant = (self.get_value(parameter.format_key(each)) for each in _OTHER_TABLES)
        return role, constant

    def is_declared(self, parameter: Parameter) -> bool:
        return self.get_assignment(parameter) != (None, None)

    def list_parameters(self) -> list[Parameter]:
        matches = filter(None, map(_PARAMETER_KEY.fullmatch, self._values))
        return [Parameter(match[2], match[1].startswith("constructor")) for match in matches]

    def override_convention(self, convention: Convention) -> Convention:
        """Raises `ConventionError` if the declarations do not suit the rest of `convention`."""
        return decode_convention(_merge_tables(encode_value(convention), self._tables))

    def override_if_valid(self, convention: Convention) -> Convention:
        """For a convention that is still incomplete."""
        with suppress(ConventionError):
            return self.override_convention(convention)
        return convention
