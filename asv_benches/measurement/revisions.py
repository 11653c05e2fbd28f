"""Copies of a repository's revisions, made without writing to the repository.

They are cached under a digest of their content, so that compiled kernels are reused.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement import cache
from sinkspec.asv_benches.measurement.isolation import is_harness_module

_RETAINED_COPY_COUNT = 8
_RETENTION_SECONDS = 6 * 3600


class Revision(NamedTuple):
    label: str
    directory: Path
    """Holds the files as `tree`, and the packages under their import names as `site`."""
    repository: Path

    @property
    def source_tree(self) -> Path:
        return self.directory / "tree"

    @property
    def is_sinkspec(self) -> bool:
        return (self.directory / "site" / "sinkspec" / "__init__.py").is_file()

    @property
    def import_path(self) -> list[Path]:
        return [self.directory / "site", self.source_tree, self.source_tree / "src"]


def run_git(
    directory: Path,
    *arguments: str,
    error_message: str | None = None,
    environment: dict[str, str] | None = None,
) -> bytes:
    variables = os.environ | (environment or {})
    try:
        completed = subprocess.run(
            ["git", *arguments], cwd=directory, env=variables, capture_output=True
        )
    except FileNotFoundError:
        raise MeasurementError("git is not installed") from None
    if completed.returncode:
        raise MeasurementError(error_message or f"git: {os.fsdecode(completed.stderr).strip()}")
    return completed.stdout


def find_repository(directory: Path) -> Path:
    error_message = f"{directory} is not in a git repository"
    root = run_git(directory, "rev-parse", "--show-toplevel", error_message=error_message)
    return Path(os.fsdecode(root).rstrip("\n"))


def resolve_commit(repository: Path, name: str) -> str:
    arguments = ("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    error_message = f"no commit {name!r} in {repository}"
    return run_git(repository, *arguments, error_message=error_message).decode().strip()


def _copy_working_tree(repository: Path, tree: Path) -> None:
    listing = run_git(repository, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in set(os.fsdecode(listing).split("\0")):
        # A deleted file is still listed, and a submodule is listed as a directory.
        if (source := repository / name).is_file() or source.is_symlink():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, tree / name, follow_symlinks=False)


def _extract_commit(repository: Path, commit: str, tree: Path) -> None:
    """Uses a temporary index, because `git archive` omits the files marked export-ignore."""
    index_variable = {"GIT_INDEX_FILE": str(tree.parent.with_name("index"))}
    overrides = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
    run_git(repository, *overrides, "read-tree", commit, environment=index_variable)
    checkout = ("checkout-index", "--all", f"--prefix={tree}/")
    run_git(repository, *overrides, *checkout, environment=index_variable)


def _install_packages(tree: Path, site: Path) -> None:
    """Copies the packages to their import names, by setuptools' `package-dir` table."""
    try:
        project = tomllib.loads((tree / "pyproject.toml").read_text(encoding="utf-8"))
        table = project["tool"]["setuptools"]["package-dir"]
    except (OSError, KeyError, ValueError):
        return
    for package, directory in sorted(table.items()):
        source = (tree / directory).resolve()
        if not is_harness_module(package) and source.is_dir() and source.is_relative_to(tree):
            target = site.joinpath(*package.split("."))
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)


def _hash_tree(tree: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(tree.rglob("*")):
        if path.is_file():
            digest.update(os.fsencode(path.relative_to(tree)) + b"\0")
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:20]


def _remove_old_copies(cache_directory: Path) -> None:
    """Keeps the most recent copies, and any that another run may still be using."""
    with suppress(OSError):
        copies = sorted(cache_directory.iterdir(), key=lambda path: path.stat().st_mtime)
        for directory in copies[:-_RETAINED_COPY_COUNT]:
            if time.time() - directory.stat().st_mtime > _RETENTION_SECONDS:
                shutil.rmtree(directory, ignore_errors=True)


def export_revision(repository: Path, name: str | None) -> Revision:
    """Copies a commit or, for None, the working tree with its uncommitted and untracked files."""
    commit = None if name is None else resolve_commit(repository, name)
    cache_directory = cache.get_cache_directory().resolve() / "revisions"
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        temporary_directory = tempfile.TemporaryDirectory(dir=cache_directory)
    except OSError as error:
        remedy = "set SINKSPEC_CACHE_DIR to a writable directory"
        raise MeasurementError(
            f"cannot write to {cache_directory}: {error.strerror}; {remedy}"
        ) from None
    with temporary_directory:
        tree = Path(temporary_directory.name, "copy", "tree")
        tree.mkdir(parents=True)
        if commit is None:
            _copy_working_tree(repository, tree)
        else:
            _extract_commit(repository, commit, tree)
        directory = cache_directory / _hash_tree(tree)
        if not directory.exists():
            _install_packages(tree, tree.with_name("site"))
            with suppress(OSError):  # another run has just made the same copy
                tree.parent.rename(directory)
    os.utime(directory)
    _remove_old_copies(cache_directory)
    label = "the working tree" if commit is None else f"{name} ({commit[:8]})"
    return Revision(label if name != commit or not commit else commit[:8], directory, repository)
