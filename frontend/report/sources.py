"""Reads saved results from files and directories, and groups them by machine."""

import errno
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from sinkspec.asv_benches.commands.bench import results as bench_results
from sinkspec.asv_benches.commands.bench.results import BenchResults
from sinkspec.conformance.storage.check_results import CHECK_FORMAT, CheckResults
from sinkspec.conformance.storage.files import StorageError
from sinkspec.conformance.storage.formats import Format, read_json_object
from sinkspec.conformance.storage.provenance import Machine
from sinkspec.report import plan_results
from sinkspec.report.plan_results import PlanResults

Run = CheckResults | BenchResults
Record = Run | PlanResults

_FORMATS: tuple[Format[Any], ...] = (CHECK_FORMAT, bench_results.FORMAT, plan_results.FORMAT)


class MachineResults(NamedTuple):
    """The runs on one device of one computer. Times are compared only within a run."""

    label: str
    machine: Machine
    runs: list[Run]
    """The newest first."""

    @property
    def checks(self) -> list[CheckResults]:
        return [run for run in self.runs if isinstance(run, CheckResults)]

    @property
    def benches(self) -> list[BenchResults]:
        return [run for run in self.runs if isinstance(run, BenchResults)]


def get_format_name(run: Run) -> str:
    return next(each.name for each in _FORMATS if isinstance(run, each.record_type))


def _list_json_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(path.glob("*.json")):
        return files
    cause = "it contains no JSON file" if os.access(path, os.R_OK) else os.strerror(errno.EACCES)
    raise StorageError(f"cannot read the directory {path}: {cause}")


def _read_record(path: Path) -> Record:
    content = read_json_object(path)
    for file_format in _FORMATS:
        if file_format.name == content["format"]:
            return file_format.decode_record(content, path)
    raise StorageError(
        f"{path} has format {content['format']!r}; "
        "a report is built from the JSON of check, bench and report"
    )


def read_records(paths: Iterable[Path]) -> dict[Path, Record]:
    """Returns each distinct record once, even if its file is named twice or was copied."""
    records: dict[Path, Record] = {}
    for file in (file for path in paths for file in _list_json_files(path)):
        if (record := _read_record(file)) not in records.values():
            records[file] = record
    return records


def group_by_machine(records: Iterable[Record]) -> list[MachineResults]:
    """Machines with the same name and different hardware stay separate."""
    groups: dict[tuple[Machine, str], list[Run]] = {}
    for record in records:
        if not isinstance(record, PlanResults):  # those are not timed, and always from the CPU
            groups.setdefault((record.machine, record.device), []).append(record)
    machines, label_counts = [], Counter[str]()
    for (machine, device), runs in groups.items():
        label = f"{machine.name}, {device}"
        label_counts[label] += 1
        suffix = f" ({label_counts[label]})" if label_counts[label] > 1 else ""
        runs.sort(key=lambda run: run.created, reverse=True)
        machines.append(MachineResults(label + suffix, machine, runs))
    return machines
