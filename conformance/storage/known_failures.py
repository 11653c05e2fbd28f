"""The TOML format `sinkspec-known-failures`. A listed test that passes is itself a failure."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from sinkspec.conformance.storage.check_results import (
    DERIVATIVE_MODES,
    IMPORT_CASE,
    CheckName,
    Outcome,
    TestResult,
)
from sinkspec.conformance.storage.codec import declare_field, encode_value
from sinkspec.conformance.storage.files import StorageError, read_text
from sinkspec.conformance.storage.formats import Format
from sinkspec.spec import rules


@dataclass(frozen=True, kw_only=True)
class TestPattern:
    """Shell-style patterns for the fields of `TestResult` with the same names."""

    __test__ = False  # for pytest

    case: str
    implementation: str = declare_field("subject", optional=True, default="*")
    engine: str = declare_field(optional=True, default="*")
    device: str = declare_field(optional=True, default="*")
    dtype: str = declare_field(optional=True, default="*")
    mode: str = declare_field(optional=True, default="*")
    derivative_mode: str = declare_field("aspect", optional=True, default="*")

    def matches_test(self, test: TestResult) -> bool:
        names = (field.name for field in fields(TestPattern))
        return all(fnmatchcase(getattr(test, name), getattr(self, name)) for name in names)


@dataclass(frozen=True, kw_only=True)
class KnownFailure(TestPattern):
    reason: str
    requirement: str | None = declare_field("when", optional=True, default=None)
    """The package versions to which the entry is limited."""

    def is_applicable(self) -> bool:
        if self.requirement is None:
            return True
        requirement = Requirement(self.requirement)
        try:
            installed_version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            return False
        return requirement.specifier.contains(installed_version, prereleases=True)


@dataclass(frozen=True)
class KnownFailures:
    entries: tuple[KnownFailure, ...] = declare_field("failure", optional=True, default=())

    def apply_to(self, test: TestResult) -> TestResult:
        """Updates the outcome of `test` by the first entry that matches it, and returns it."""
        entry = next((entry for entry in self.entries if entry.matches_test(test)), None)
        if entry and test.outcome.is_failure:
            test.outcome, test.reason = Outcome.KNOWN_FAILURE, entry.reason
        elif entry and test.outcome is Outcome.PASS:
            test.outcome, test.failed_checks = Outcome.FAIL, [CheckName.UNEXPECTED_PASS]
            test.reason = f"the test passes, but is listed as failing: {entry.reason}"
        return test


KNOWN_FAILURES_FORMAT = Format("sinkspec-known-failures", 1, KnownFailures)
_ENTRY_KEYS = list(encode_value(KnownFailure(case="", reason="")))


def read_known_failures(path: Path | None, case_names: Collection[str]) -> KnownFailures:
    """The entries that apply to the installed packages; there are none without a `path`."""
    if path is None:
        return KnownFailures()
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise StorageError(f"{path} is not valid TOML: {error}") from None
    KNOWN_FAILURES_FORMAT.validate_header(content, path)
    # People write this file, so unknown keys are errors, unlike in the other formats.
    tables = content.get("failure", [])
    if set(content) - {"format", "version", "failure"} or not isinstance(tables, list):
        raise StorageError(f"{path} may contain only format, version and [[failure]] tables")
    for number, table in enumerate(tables, 1):
        if error_message := _find_entry_error(table, case_names):
            raise StorageError(f"{path}, failure {number}: {error_message}")
    entries = KNOWN_FAILURES_FORMAT.decode_record(content, path).entries
    return KnownFailures(tuple(entry for entry in entries if entry.is_applicable()))


def _find_entry_error(table: Any, case_names: Collection[str]) -> str | None:
    # The patterns under these keys must match something, so that a misspelling is an error.
    choices = {
        "case": [*case_names, IMPORT_CASE],
        "dtype": rules.MACHINE_EPSILON,
        "aspect": DERIVATIVE_MODES,
    }
    if not isinstance(table, dict):
        return "the entry must be a [[failure]] table"
    for key, value in table.items():
        if key not in _ENTRY_KEYS:
            return f"unknown key {key!r}; the keys are {', '.join(_ENTRY_KEYS)}"
        if not isinstance(value, str):
            return f"{key} must be a string, got {value!r}"
        if key in choices and not any(fnmatchcase(choice, value) for choice in choices[key]):
            return f"no {key} matches {value!r}"
    if missing := [key for key in ("case", "reason") if not table.get(key, "").strip()]:
        return f"the entry needs a {' and a '.join(missing)}"
    try:
        Requirement(table.get("when", "sinkspec"))
    except InvalidRequirement:
        return f"when must be a package and a version range like 'pot<0.10', got {table['when']!r}"
    return None
