"""What the asv suites measure. asv imports this for every value, so it must import quickly."""

import json
import os
from typing import NamedTuple

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.measurement.implementation import get_default_mode, get_modes
from sinkspec.backends import registry

_VARIABLE = "SINKSPEC_TRACK"


class SuiteConfig(NamedTuple):
    """Passed from `sinkspec record` through asv. The defaults measure the installed sinkspec."""

    impl: str | None = None
    workload_names: list[str] | None = None
    """Those that the suite `Operations` lists, including any that this run does not measure."""
    plan_path: str | None = None
    """A pickled `RecordPlan`."""
    revision_directory: str | None = None
    repository: str = ""

    def to_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self._asdict())}

    @classmethod
    def from_environment(cls) -> "SuiteConfig":
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))


def get_suite_workloads(suite: str) -> workloads.Workloads:
    return workloads.OPERATIONS if suite == "operations" else workloads.SPEED


def list_parameters(suite: str) -> tuple[list[str], list[str]]:
    """The workloads, and the variants as "backend engine mode". asv stores both."""
    backends = registry.list_backend_names()
    config = SuiteConfig.from_environment()
    if config.impl:
        variants = [f"{backend} port eager" for backend in backends]
    else:
        variants = [
            f"{backend} {engine} {mode}"
            for backend in backends
            for engine in ("fused", "native")
            for mode in get_modes(backend)
            if suite == "operations" or mode == get_default_mode(backend, engine)
        ]
    names = config.workload_names if suite == "operations" else None
    return names or list(get_suite_workloads(suite)), variants
