"""`sinkspec compare`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sinkspec.cli import checking, port_options, problem_options
from sinkspec.cli.common import DeviceOption, exit_with_error, show_progress

if TYPE_CHECKING:
    from sinkspec.conformance.storage.comparison_results import ComparisonResults

SideArgument = Annotated[
    str, typer.Argument(help="FILE.py:FUNC, MODULE:FUNC, or a backend's name.")
]


def run_compare(
    left: SideArgument,
    right: SideArgument,
    op: Annotated[str | None, typer.Option(help="The operation that both compute.")] = None,
    frameworks: Annotated[
        list[str] | None,
        typer.Option("--framework", help="Once for both functions, or once for each."),
    ] = None,
    convention_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--convention", help="Once for both functions, or once for each, with - for none."
        ),
    ] = None,
    shape: problem_options.ShapeOption = None,
    data_path: problem_options.DataOption = None,
    array_assignments: problem_options.ArrayOption = None,
    eps: problem_options.EpsOption = None,
    max_difference: Annotated[
        float, typer.Option("--within", min=0, help="Exit with 1 above this relative difference.")
    ] = math.inf,
    level: checking.LevelOption = "core",
    patterns: checking.CasesOption = None,
    dtypes: checking.DtypesOption = None,
    device: DeviceOption = "cpu",
    tol: checking.TolOption = None,
    sweeps: checking.SweepsOption = None,
    grad: port_options.PortGradOption = None,
    timeout: checking.TimeoutOption = None,
    json_path: checking.JsonOption = None,
) -> None:
    """Show the differences between two implementations on the same inputs."""
    sources = [side for side in (left, right) if ":" in side]
    frameworks, convention_paths = frameworks or [], convention_paths or []
    for name, values in (("framework", frameworks), ("convention", convention_paths)):
        is_missing = name == "framework" and sources and not (values or convention_paths)
        if is_missing or len(values) > len(sources):
            exit_with_error(
                f"give --{name} once for both functions or once for each, and not for a backend"
            )

    from sinkspec.conformance.compare import compare_implementations
    from sinkspec.conformance.port_flags import PortFlags, load_optional_user_call
    from sinkspec.conformance.port_inputs import PortOptions
    from sinkspec.conformance.ports import PORT_TIMEOUT, Port
    from sinkspec.conformance.selection import CaseSelection
    from sinkspec.conformance.storage.comparison_results import COMPARISON_FORMAT
    from sinkspec.conformance.storage.convention_file import read_convention
    from sinkspec.conformance.user_data import UserData

    with checking.guard_run(json_path, timeout=timeout):
        paths = [None if path == Path("-") else path for path in convention_paths]
        declared = [read_convention(path) for path in paths if path]
        if not (op := op or next((each.op for each in declared), None)):
            exit_with_error("give --op, or a --convention")
        options = PortOptions(tol, sweeps, grad or "exact")
        options.validate_for(op)
        default_framework = next((each.framework for each in declared), None)
        side_frameworks, side_paths = iter(frameworks * 2), iter(paths * 2)

        def build_port(source: str) -> Port:
            path = next(side_paths, None)
            framework = next(side_frameworks, None if path else default_framework)
            return PortFlags(op, framework, path, tol, sweeps, grad).build_port(source)

        implementations = [build_port(side) if ":" in side else side for side in (left, right)]
        conventions = [
            x.convention for x in implementations if isinstance(x, Port) and x.convention
        ]
        selection = CaseSelection(level, op, patterns or (), dtypes or (), device=device)
        data = UserData(shape, data_path, array_assignments or ())
        user_call = load_optional_user_call(selection, data, eps, next(iter(conventions), None))
        with show_progress("Comparing") as progress:
            results = compare_implementations(
                implementations, selection, options, timeout or PORT_TIMEOUT, progress, user_call
            )
        if json_path:
            COMPARISON_FORMAT.write_record(json_path, results)

    largest_difference = _print_differences(results)
    _print_conventions(results)
    is_within_limit = largest_difference <= max_difference and largest_difference < math.inf
    raise typer.Exit(0 if is_within_limit and not any(row.error for row in results.rows) else 1)


def _print_conventions(results: "ComparisonResults") -> None:
    from sinkspec.conformance.conventions.description import describe_convention

    for name, convention in zip(results.implementations, results.conventions or (), strict=False):
        if convention:
            checking.print_line(f"{name} was called under this convention:", "bold")
            checking.print_indented(describe_convention(convention))


def _print_differences(results: "ComparisonResults") -> float:
    """Prints the largest difference for each dtype and output, and returns the largest of all."""
    largest: dict[tuple[str, str], tuple[float, str]] = {}
    for row in results.rows:
        if row.error:
            checking.print_line(f"{row.case} {row.dtype}: {row.error}", "red")
        for name, difference in row.differences.items():
            is_finite = difference is not None and math.isfinite(difference)
            entry = (difference or 0.0) if is_finite else math.inf, row.case
            largest[row.dtype, name] = max(largest.get((row.dtype, name), entry), entry)
    rows = [[*key, f"{difference:.1e}", case] for key, (difference, case) in largest.items()]
    checking.print_table([["dtype", "output", "largest relative L1 difference", "case"], *rows])
    return max((difference for difference, _ in largest.values()), default=0.0)
