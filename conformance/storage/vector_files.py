"""The format `sinkspec-vectors`: a manifest, and a directory of array files for each entry.

Exported test vectors and saved failing inputs both have this format. Version 2 added JSON arrays,
and the traits that describe a port's sweeps.
"""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

import numpy as np
from packaging.version import InvalidVersion, Version

from sinkspec import spec
from sinkspec.conformance.storage.codec import Constraint, declare_field
from sinkspec.conformance.storage.files import (
    StorageError,
    read_text,
    translate_os_errors,
    write_bytes,
    write_text,
)
from sinkspec.conformance.storage.formats import Format
from sinkspec.conformance.storage.json_arrays import format_json_array, parse_json_array
from sinkspec.conformance.storage.traits import Traits
from sinkspec.spec import rules
from sinkspec.spec.signatures import SIGNATURES

MANIFEST_NAME = "manifest.json"
ArrayFormat = Literal["npy", "json"]
"""Also the extension of an array's file."""
ARRAY_FORMATS: tuple[ArrayFormat, ...] = get_args(ArrayFormat)


def _is_case_name(name: str) -> bool:
    """The name is also a relative path, which must stay inside the directory."""
    op, _, label = name.partition("/")
    return op in SIGNATURES and re.fullmatch(r"\w[\w.+-]*", label) is not None


@dataclass(kw_only=True)
class VectorEntry:
    case: Annotated[str, Constraint("a case name, OPERATION/LABEL", _is_case_name)]
    dtype: Annotated[str, Constraint("a floating-point dtype", rules.MACHINE_EPSILON.__contains__)]
    directory: str = declare_field("folder")
    op: str
    options: dict[str, float | str | None]
    files: list[str]
    """The names of the arrays, without the extension."""
    traits: Traits


@dataclass(kw_only=True)
class VectorManifest:
    spec_version: str = declare_field("spec")
    array_format: ArrayFormat = declare_field(optional=True, default="npy")
    entries: list[VectorEntry] = declare_field("cases")


VECTORS_FORMAT = Format("sinkspec-vectors", 2, VectorManifest)


def get_entry_directory(case_name: str, dtype: str) -> Path:
    return Path(case_name, dtype)


def read_manifest(directory: Path) -> VectorManifest:
    """Accepts an earlier specification's vectors, since only their inputs are used."""
    path = directory / MANIFEST_NAME
    manifest = VECTORS_FORMAT.read_record(path)
    try:
        version = Version(manifest.spec_version)
    except InvalidVersion:
        raise StorageError(
            f"{path} is corrupt: spec must be a version, not {manifest.spec_version!r}"
        ) from None
    if version > Version(spec.VERSION):
        raise StorageError(
            f"{path} follows spec {version}, and this is {spec.VERSION}; upgrade sinkspec"
        )
    return manifest


def read_array(path: Path) -> np.ndarray:
    if path.suffix != ".json":
        return _read_npy_array(path)
    text = read_text(path)
    try:
        return parse_json_array(text)
    except ValueError as error:
        raise StorageError(f"cannot read an array from {path}: {error}") from None


def _read_npy_array(path: Path) -> np.ndarray:
    """Never unpickles, and rejects a header that declares more data than the file contains."""
    with translate_os_errors("read", path):
        try:
            array = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            raise StorageError(f"{path} is not a complete numeric .npy array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise StorageError(f"{path} must contain real numbers, not {array.dtype}")
    return np.array(array, array.dtype.newbyteorder("="))


def write_array(path: Path, array: np.ndarray) -> None:
    if path.suffix == ".json":
        write_text(path, format_json_array(np.asarray(array)))
    else:
        np.save(content := io.BytesIO(), np.asarray(array, order="C"))
        write_bytes(path, content.getvalue())
