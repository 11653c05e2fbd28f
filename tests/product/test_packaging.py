import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PACKAGE_DIRECTORIES = PROJECT["tool"]["setuptools"]["package-dir"]

USER_CODE = """
from typing import assert_type

import numpy as np
import sinkspec
from sinkspec.backends.numpy import align


class Tensor: ...


result = sinkspec.sinkhorn(Tensor(), eps=0.1)
assert_type(result, sinkspec.SinkhornResult[Tensor])
assert_type(result.plan, Tensor)
assert_type(sinkspec.triplet_loss(Tensor(), Tensor(), Tensor()), Tensor)


def head(features: np.ndarray) -> None:
    assert_type(align(features, features).transport_cost, np.ndarray)


# Strict mode reports an ignore that hides no error.
result.plans  # type: ignore[attr-defined]
sinkspec.align(Tensor(), Tensor(), grad="envelope")  # type: ignore
"""


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """The contents of a wheel, built from a copy so that the checkout stays clean."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for directory in PACKAGE_DIRECTORIES.values():
        shutil.copytree(
            ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "-wn"], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(target)
    return target


def test_wheel_contains_every_file_and_licence(wheel_directory):
    expected = [
        Path(*package.split("."), name)
        for package, directory in PACKAGE_DIRECTORIES.items()
        for name in subprocess.check_output(
            ["git", "ls-files"], cwd=ROOT / directory, text=True
        ).split()
    ]
    assert [path for path in expected if not (wheel_directory / path).exists()] == []
    assert list(wheel_directory.glob("*.dist-info/licenses/LICENSE"))


def test_type_checker_infers_array_type(wheel_directory, tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    # Reading the frameworks' own annotations would take minutes.
    skipped = "torch.*,jax.*,tensorflow.*,keras.*,numba.*,triton.*,ot.*"
    settings = "follow_imports = skip\nfollow_imports_for_stubs = true\n"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = true\n[mypy-{skipped}]\n{settings}")
    completed = subprocess.run(
        [sys.executable, "-m", "mypy", "user.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(wheel_directory)},
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stdout


def test_version_matches_command_and_changelog(cli):
    version = PROJECT["project"]["version"]
    assert cli("--version").stdout == f"sinkspec {version}\n"
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
