"""Reads the arrays of a .npy, .npz or .safetensors file, shapes first. Nothing is unpickled."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np
import safetensors

from sinkspec.conformance.storage.files import StorageError
from sinkspec.spec.rules import Shape


class LazyArray(NamedTuple):
    """An array whose shape is known before it is read or generated."""

    shape: Shape
    load: Callable[[], np.ndarray]


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    format_errors = (
        ValueError,
        EOFError,
        SyntaxError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    )
    try:
        yield
    except StorageError:  # a `ValueError`, but not a sign of corruption
        raise
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror or error}") from None
    except (*format_errors, TokenError, safetensors.SafetensorError) as error:
        raise StorageError(f"{path} is corrupt: {error}") from None


def _index_npy(path: Path, open_file: Callable[[], AbstractContextManager[IO[bytes]]]) -> LazyArray:
    with open_file() as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0
            if is_version_1
            else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)

    def load_array() -> np.ndarray:
        if dtype.hasobject:
            raise StorageError(f"{path} holds pickled objects, which are never loaded")
        with _translate_read_errors(path), open_file() as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    return LazyArray(shape, load_array)


def _index_npz(path: Path) -> dict[str, LazyArray]:
    @contextmanager
    def open_member(name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(name) as file:
            yield file

    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
    return {
        name.removesuffix(".npy"): _index_npy(path, partial(open_member, name)) for name in names
    }


def _index_safetensors(path: Path) -> dict[str, LazyArray]:
    def load_array(name: str) -> np.ndarray:
        with _translate_read_errors(path), safetensors.safe_open(path, "numpy") as file:
            dtype_code = file.get_slice(name).get_dtype()
            if (
                dtype_code == "BF16"
            ):  # NumPy has no such type, but it is the upper half of a float32
                raw = dict(safetensors.deserialize(path.read_bytes()))[name]
                bits = np.frombuffer(raw["data"], "<u2").astype(np.uint32) << 16
                return bits.view(np.float32).reshape(raw["shape"])
            if not re.fullmatch(r"F(16|32|64)|[IU]\d+|BOOL", dtype_code):
                raise StorageError(f"array {name!r} has dtype {dtype_code}, which is not supported")
            return file.get_tensor(name)

    path.open("rb").close()  # raises the system's error for a missing file or a directory
    with safetensors.safe_open(path, "numpy") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    return {name: LazyArray(shape, partial(load_array, name)) for name, shape in shapes.items()}


def index_array_file(path: Path) -> dict[str, LazyArray]:
    with _translate_read_errors(path):
        match path.suffix.lower():
            case ".npy":
                return {"arr_0": _index_npy(path, lambda: path.open("rb"))}
            case ".npz":
                return _index_npz(path)
            case ".safetensors":
                return _index_safetensors(path)
    raise StorageError(f"{path} must be a .npy, .npz or .safetensors file")
