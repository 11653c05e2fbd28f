"""`sinkspec check`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sinkspec.cli import checking, port_options, problem_options
from sinkspec.cli.common import DeviceOption, exit_with_error, show_progress


def run_check(
    backends: Annotated[
        list[str] | None,
        typer.Option("--backend", help="A backend; by default all installed. Repeatable."),
    ] = None,
    impl: port_options.ImplOption = None,
    op: checking.OpOption = None,
    framework: port_options.FrameworkOption = None,
    convention_path: port_options.ConventionOption = None,
    shape: problem_options.ShapeOption = None,
    data_path: problem_options.DataOption = None,
    array_assignments: problem_options.ArrayOption = None,
    eps: problem_options.EpsOption = None,
    level: Annotated[
        str | None,
        typer.Option(
            help="core: ordinary inputs (the default for --impl). quick: edge cases too (the "
            "default for backends). full: with every dtype, derivative and compiler."
        ),
    ] = None,
    patterns: checking.CasesOption = None,
    dtypes: checking.DtypesOption = None,
    engines: checking.EnginesOption = None,
    modes: Annotated[
        list[str] | None, typer.Option("--mode", help="eager, graph or compiled. Repeatable.")
    ] = None,
    derivative_modes: Annotated[
        list[str] | None,
        typer.Option("--aspect", help="values, reverse, forward or second. Repeatable."),
    ] = None,
    device: DeviceOption = "cpu",
    tol: checking.TolOption = None,
    sweeps: checking.SweepsOption = None,
    grad: port_options.PortGradOption = None,
    timeout: checking.TimeoutOption = None,
    known_failures_path: checking.KnownFailuresOption = None,
    failure_directory: Annotated[
        Path, typer.Option("--save", help="The directory for a port's smallest failing input.")
    ] = Path("sinkspec-failures"),
    replay_directory: Annotated[
        Path | None, typer.Option("--replay", help="Run --impl on a saved input.")
    ] = None,
    json_path: checking.JsonOption = None,
    junit_path: checking.JunitOption = None,
    markdown_path: Annotated[
        Path | None, typer.Option("--markdown", help="Write the support tables to this file.")
    ] = None,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases and stop.")] = False,
) -> None:
    """Check the backends, or your own function, against the specification.

    Exit status: 0 conforms, 1 does not, 2 could not run.
    """
    port_flags = {
        "framework": framework,
        "convention": convention_path,
        "tol": tol,
        "sweeps": sweeps,
        "grad": None if grad == "exact" else grad,
        "replay": replay_directory,
    }
    given_flags = [f"--{name}" for name, value in port_flags.items() if value is not None]
    if impl is None and given_flags:
        exit_with_error(f"{given_flags[0]} describes a port; add --impl")
    if replay_directory and (shape or data_path):
        exit_with_error("--replay runs a saved input; omit --shape and --data")
    if impl is not None and (backends or engines):
        exit_with_error("--backend and --engine select backends; omit them with --impl")

    from sinkspec.conformance import ports, runner
    from sinkspec.conformance.port_flags import PortFlags, load_optional_user_call
    from sinkspec.conformance.port_inputs import list_case_names
    from sinkspec.conformance.selection import CaseSelection
    from sinkspec.conformance.storage.files import write_text
    from sinkspec.conformance.storage.known_failures import read_known_failures
    from sinkspec.conformance.storage.support_tables import format_support_tables
    from sinkspec.conformance.user_data import UserData

    with checking.guard_run(junit_path, markdown_path, timeout=timeout):
        flags = PortFlags(op, framework, convention_path, tol, sweeps, grad)
        port = None if impl is None else flags.build_port(impl)
        selection = CaseSelection(
            level=level or ("core" if impl else "quick"),
            op=port.op if port else op,
            patterns=patterns or (),
            dtypes=dtypes or (),
            engines=engines or (),
            modes=modes or (),
            derivative_modes=derivative_modes or (),
            device=device,
        )
        data = UserData(shape, data_path, array_assignments or ())
        user_call = load_optional_user_call(selection, data, eps, port.convention if port else None)
        if list_cases:
            select_cases = partial(ports.select_cases, port) if port else runner.select_cases
            for case in select_cases(selection, user_call):
                checking.print_line(f"{case.name:42}{case.description}")
            return
        known_failures = read_known_failures(known_failures_path, list_case_names())
        with show_progress("Checking") as progress:
            if port:
                results = ports.run_port_check(
                    port,
                    selection,
                    user_call=user_call,
                    timeout=timeout or ports.PORT_TIMEOUT,
                    known_failures=known_failures,
                    replay_directory=replay_directory,
                    failure_directory=None if replay_directory else failure_directory,
                    progress=progress,
                    output_path=json_path,
                )
            else:
                results = runner.run_backend_check(
                    backends or (),
                    selection,
                    user_call=user_call,
                    timeout=timeout or runner.BACKEND_TIMEOUT,
                    known_failures=known_failures,
                    progress=progress,
                    output_path=json_path,
                )
        if markdown_path:
            write_text(markdown_path, format_support_tables(results.tests))
        checking.report_and_exit(results, junit_path)
