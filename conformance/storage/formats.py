"""The reader and writer of every stored format. Each file names its format and version."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from sinkspec.conformance.storage.codec import DecodeError, decode_value, encode_value
from sinkspec.conformance.storage.files import StorageError, read_text, write_text

RecordT = TypeVar("RecordT")
JsonObject = dict[str, Any]
"""A file's contents, before they are decoded or after they are encoded."""


def read_json_object(path: Path) -> JsonObject:
    """Reads a file of any format, for a caller that selects a `Format` by the key "format"."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or "format" not in content:
        raise StorageError(f"{path} is not a sinkspec file: it has no key 'format'")
    return content


@dataclass(frozen=True)
class Format(Generic[RecordT]):
    """A stored format. Increase `version` whenever an older reader would misread a new file."""

    name: str
    version: int
    record_type: type[RecordT]
    older_record_types: Mapping[int, type[RecordT]] = field(default_factory=dict)
    """By version, for those that `record_type` cannot represent."""

    def encode_record(self, record: RecordT) -> JsonObject:
        return {"format": self.name, "version": self.version} | encode_value(record)

    def write_record(self, path: Path, record: RecordT) -> None:
        write_text(path, json.dumps(self.encode_record(record), indent=1, allow_nan=False) + "\n")

    def read_record(self, path: Path) -> RecordT:
        return self.decode_record(read_json_object(path), path)

    def decode_record(self, content: JsonObject, path: Path) -> RecordT:
        """Validates `content`, which was read from `path`, and returns it as a record."""
        record_type = self.older_record_types.get(
            self.validate_header(content, path), self.record_type
        )
        try:
            return decode_value(content, record_type)
        except DecodeError as error:
            raise StorageError(f"{path} is corrupt: {error}") from None

    def validate_header(self, content: JsonObject, path: Path) -> int:
        """Returns the file's version, if it has this format and this sinkspec can read it."""
        name, version = content.get("format"), content.get("version")
        if name != self.name:
            raise StorageError(f"{path} must have format {self.name!r}, but has {name!r}")
        if type(version) is not int or version < 1:
            raise StorageError(f"{path} must have a positive integer version, not {version!r}")
        if version > self.version:
            raise StorageError(
                f"{path} has version {version} of {name}, and this sinkspec reads up to "
                f"version {self.version}; upgrade sinkspec"
            )
        return version
