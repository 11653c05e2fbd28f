"""`sinkspec fuzz`."""

import shlex
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from sinkspec.cli import checking, port_options
from sinkspec.cli.common import DeviceOption, exit_with_error, show_progress

if TYPE_CHECKING:
    from sinkspec.conformance.storage.fuzz_results import FuzzResults, PortFuzzResults

_MAX_PRINTED_FINDINGS = 10
_BACKEND_PROBLEM_COUNT, _PORT_PROBLEM_COUNT = 10_000, 200


def run_fuzz(
    backend: Annotated[
        str | None, typer.Option(help="The backend that solves the problems; by default numpy.")
    ] = None,
    impl: port_options.ImplOption = None,
    op: checking.OpOption = None,
    framework: port_options.FrameworkOption = None,
    convention_path: port_options.ConventionOption = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**9,
            help=f"The number of problems: by default {_BACKEND_PROBLEM_COUNT}, "
            f"or {_PORT_PROBLEM_COUNT} for --impl.",
        ),
    ] = None,
    first_index: Annotated[
        int, typer.Option("--first", min=0, help="The index of the first problem.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, help="Selects the sequence of problems.")] = 0,
    level: Annotated[
        str | None,
        typer.Option(help="For --impl. core (the default): ordinary inputs. full: hard ones."),
    ] = None,
    dtypes: checking.DtypesOption = None,
    tol: checking.TolOption = None,
    sweeps: checking.SweepsOption = None,
    grad: port_options.PortGradOption = None,
    timeout: checking.TimeoutOption = None,
    engines: checking.EnginesOption = None,
    device: DeviceOption = "cpu",
    json_path: checking.JsonOption = None,
) -> None:
    """Check a backend, or your own function, on random problems.

    Exit status 1 if your function fails on any problem. For a backend: if a result is wrong and
    marked converged, or under 99.9% of feasible problems converge.
    """
    port_flags = {
        "op": op,
        "framework": framework,
        "convention": convention_path,
        "level": level,
        "dtype": dtypes,
        "tol": tol,
        "sweeps": sweeps,
        "grad": grad,
        "timeout": timeout,
    }
    shared_flags = {"device": None if device == "cpu" else device, "seed": seed}
    count = count or (_BACKEND_PROBLEM_COUNT if impl is None else _PORT_PROBLEM_COUNT)
    indices = range(first_index, first_index + count)
    if impl is None:
        if given := [name for name, value in port_flags.items() if value is not None]:
            exit_with_error(f"--{given[0]} describes a port; add --impl")
        from sinkspec.conformance.fuzz import fuzz_backend

        with checking.guard_run(), show_progress("Solving") as progress:
            results = fuzz_backend(
                backend or "numpy",
                indices,
                seed=seed,
                engines=engines or (),
                device=device,
                progress=progress,
                output_path=json_path,
            )
        _print_backend_results(results, {"backend": results.backend} | shared_flags)
        raise typer.Exit(0 if results.is_passing else 1)

    if backend or engines:
        exit_with_error("--backend and --engine select backends; omit them with --impl")
    from sinkspec.conformance.port_flags import PortFlags
    from sinkspec.conformance.port_fuzz import fuzz_port
    from sinkspec.conformance.ports import PORT_TIMEOUT

    with checking.guard_run(timeout=timeout), show_progress("Checking") as progress:
        port_results = fuzz_port(
            PortFlags(op, framework, convention_path, tol, sweeps, grad).build_port(impl),
            indices,
            partial(_format_command, {"impl": impl} | port_flags | shared_flags),
            seed=seed,
            level=level or "core",
            dtypes=dtypes or (),
            device=device,
            timeout=timeout or PORT_TIMEOUT,
            progress=progress,
            output_path=json_path,
        )
    _print_port_results(port_results, count)
    raise typer.Exit(1 if port_results.findings else 0)


def _format_command(flags: Mapping[str, object], index: int) -> str:
    """The command that repeats one problem."""
    arguments = ["sinkspec", "fuzz"]
    for name, values in {**flags, "first": index, "count": 1}.items():
        for value in values if isinstance(values, list) else [values]:
            arguments += [] if value is None else [f"--{name}", str(value)]
    return shlex.join(arguments)


def _print_backend_results(results: "FuzzResults", flags: Mapping[str, object]) -> None:
    from sinkspec.conformance.storage.fuzz_results import FuzzOutcome

    findings = sorted(results.findings, key=lambda each: each.outcome is not FuzzOutcome.WRONG)
    for finding in findings[:_MAX_PRINTED_FINDINGS]:
        problem = f"{finding.shape}, {finding.dtype}, eps {finding.eps:.2g}"
        checking.print_line(f"{problem}: {finding.outcome} {finding.reason}", "red")
        checking.print_indented(
            [_format_command({**flags, "engine": finding.engine}, finding.index)]
        )
    engines = list(results.outcome_counts)
    rows = [[results.backend, *engines]]
    for outcome in FuzzOutcome:
        rows.append([outcome, *[str(results.get_count(engine, outcome)) for engine in engines]])
    fractions = [f"{results.get_converged_fraction(engine):.2%}" for engine in engines]
    checking.print_table([*rows, ["fraction converged", *fractions]])


def _print_port_results(results: "PortFuzzResults", requested_count: int) -> None:
    for finding in results.findings:
        test, details = finding.test, [f"{name} {shape}" for name, shape in finding.shapes.items()]
        details += [f"eps {finding.eps:.2g}"] if finding.eps else []
        details += filter(None, [test.dtype, test.derivative_mode or test.case])
        checking.print_line(
            f"{test.outcome.upper()} problem {finding.index}: {', '.join(details)}", "red"
        )
        checking.print_indented([test.reason, finding.command])
    checking.print_causes([finding.test for finding in results.findings])
    counts = [results.passed_count, len(results.findings), results.skipped_count]
    checking.print_table(
        [["", "pass", "fail", "skipped"], [results.implementation, *map(str, counts)]]
    )
    if sum(counts) < requested_count:
        checking.print_line(f"The run stopped after {len(results.findings)} failures.")
    if results.convention_description:
        checking.print_line("The problems were within this convention:", "bold")
        checking.print_indented(results.convention_description)
