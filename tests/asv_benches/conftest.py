import gzip
import subprocess
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

from sinkspec.cli.measuring import WorkloadFlags

PORT_TEMPLATE = """
import os
import numpy as np

def sinkhorn(cost, a, b, eps):
    {extra}
    kernel, v = np.exp(-cost / eps), np.ones_like(b)
    for _ in range({sweeps}):
        u = a / (kernel @ v)
        v = b / (kernel.T @ u)
    return {{"plan": u[:, None] * kernel * v, "iterations": {sweeps}}}
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's cache."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SINKSPEC_CACHE_DIR", str(directory))
    return directory


@pytest.fixture(autouse=True)
def enable_pot_backends(monkeypatch):
    """A run on NumPy alone would disable POT's other frameworks for every later test."""
    for framework in ("PYTORCH", "JAX", "TENSORFLOW"):
        monkeypatch.setenv(f"POT_BACKEND_DISABLE_{framework}", "")


@pytest.fixture(autouse=True)
def limit_threads(monkeypatch):
    """BLAS threads spin-wait for each other, which takes minutes if another test has a core."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with threadpool_limits(1):
        yield


@pytest.fixture
def released_directory():
    return Path(__file__).parent / "data" / "version_0_2_0"


@pytest.fixture
def extract_released_file(released_directory, tmp_path):
    """Decompresses a file that version 0.2.0 wrote, and returns its path."""

    def extract_file(name):
        compressed = (released_directory / f"{name}.gz").read_bytes()
        (tmp_path / name).write_bytes(gzip.decompress(compressed))
        return tmp_path / name

    return extract_file


class Repository:
    def __init__(self, directory):
        self.directory = directory
        self.run_git("init", "--quiet")

    def run_git(self, *arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=0"]
        command = ["git", *identity, *arguments]
        return subprocess.check_output(command, cwd=self.directory, text=True).strip()

    def write_file(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text)

    def write_port(self, sweeps=60, extra="pass", name="port.py"):
        self.write_file(name, PORT_TEMPLATE.format(sweeps=sweeps, extra=extra))

    def commit_all(self):
        self.run_git("add", "--all")
        self.run_git("commit", "--quiet", "--allow-empty", "--message", "Change")
        return self.run_git("rev-parse", "HEAD")


@pytest.fixture
def empty_repository(tmp_path, monkeypatch):
    """A git repository, which is the working directory."""
    directory = tmp_path / "a user's project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return Repository(directory)


@pytest.fixture
def port_repository(empty_repository):
    """With one commit of a correct `port.py`."""
    empty_repository.write_port()
    empty_repository.commit_all()
    return empty_repository


CONVENTIONS = {
    "assign_scores": """
        op = "sinkhorn"
        eps = 0.05
        grad = "none"
        arguments.scores = "scores"
        returns = {outputs = "plan", scale = "rows"}
        domain.batch = "none"
        iteration = {sweeps = 3, first = "columns"}
    """,
    "normalize_in_place": """
        op = "sinkhorn"
        arguments.logits = "logits"
        returns = {outputs = "plan", scale = "columns"}
        domain = {batch = "one_axis", square = true, dtype = "float64"}
        iteration.sweeps = 5
        deviations.overwrites_inputs = true
    """,
    "add_constant": """
        op = "sinkhorn"
        domain.batch = "none"
        iteration.sweeps = 5
        deviations.added_constant = 1e-4
    """,
    "iterate_in_log_domain": """
        op = "sinkhorn"
        arguments = {logits = "logits", log_a = "log_a", log_b = "log_b", count = "sweeps"}
        returns.outputs = "log_plan"
        domain.batch = "one_axis"
        iteration.sweeps = 4
    """,
    "PointDistance": """
        op = "align"
        eps = 2.0
        distance = "sqeuclidean"
        constructor.arguments.eps = "eps"
        arguments = {x = "row_points", y = "column_points"}
        returns.outputs = ["transport_cost", "ignore"]
        domain.batch = "one_axis"
        iteration.sweeps = 4
    """,
    "sum_triplet_losses": """
        op = "triplet_loss"
        reduction = "sum"
        domain.batch = "one_axis"
    """,
}
CONVENTIONS["detach_scalings"] = CONVENTIONS["iterate_in_log_domain"]


@pytest.fixture
def declare_port(tmp_path, monkeypatch):
    """Returns the source of a port in ports/, and its convention's file if it has one."""
    monkeypatch.syspath_prepend(tmp_path)  # restores the path that loading a port extends

    def get_source_and_convention(framework, name):
        source = f"{Path(__file__).parent}/ports/{framework}_ports.py:{name}"
        if name not in CONVENTIONS:
            return source, None
        header = f'format = "sinkspec-convention"\nversion = 1\nframework = "{framework}"\n'
        (path := tmp_path / f"{name}.toml").write_text(header + CONVENTIONS[name])
        return source, path

    return get_source_and_convention


@pytest.fixture
def select_port(declare_port):
    """Returns the `WorkloadSelection` of a port in ports/, with these `WorkloadFlags`."""

    def build_selection(framework, name, **flags):
        source, path = declare_port(framework, name)
        values = dict.fromkeys(WorkloadFlags._fields) | {"impl": source, "convention_path": path}
        values |= {} if path else {"op": "sinkhorn"}
        return WorkloadFlags(**values | flags).build_selection([framework])

    return build_selection
