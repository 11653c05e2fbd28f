"""`sinkspec bench`: times sinkspec and the baselines, and evaluates the targets."""

from typing import Annotated

import typer

from sinkspec.cli import measuring, port_options, problem_options
from sinkspec.cli.common import (
    DeviceOption,
    console,
    exit_with_error,
    show_progress,
)


def run_bench(
    workloads: measuring.WorkloadsOption = None,
    backends: measuring.BackendsOption = None,
    engines: measuring.EnginesOption = None,
    parts: Annotated[
        list[str] | None,
        typer.Option(
            "--part", help="speed, curves, backward-memory, growth or startup; repeatable."
        ),
    ] = None,
    baseline_backends: Annotated[
        list[str] | None,
        typer.Option(
            "--rivals-on",
            help="The baselines' frameworks, or 'all' or 'none'; by default those of --backend.",
        ),
    ] = None,
    frameworks: measuring.FrameworksOption = None,
    impl: port_options.ImplOption = None,
    op: measuring.OpOption = None,
    convention_path: port_options.ConventionOption = None,
    tol: measuring.TolOption = None,
    sweeps: measuring.SweepsOption = None,
    grad: port_options.PortGradOption = None,
    shape: problem_options.ShapeOption = None,
    data_path: problem_options.DataOption = None,
    array_assignments: problem_options.ArrayOption = None,
    eps: problem_options.EpsOption = None,
    dtype: problem_options.DataDtypeOption = None,
    device: DeviceOption = "cpu",
    quick: Annotated[bool, typer.Option("--quick", help="A few workloads and the curves.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also list the baselines that were not timed.")
    ] = False,
    json_path: measuring.JsonOption = None,
) -> None:
    """Time sinkspec beside POT, OTT, GeomLoss and naive loops, at equal, verified accuracy.

    With --impl, check your own function, and time it beside the call that replaces it.
    Exit status: 0 measured, 1 a sinkspec call or --impl was wrong, 2 could not run.
    """
    from sinkspec.asv_benches.commands.bench.run import BenchOptions, run_benchmarks
    from sinkspec.asv_benches.formatting import format_task
    from sinkspec.asv_benches.measurement.frameworks import select_backends
    from sinkspec.cli.bench_output import print_bench_results
    from sinkspec.cli.port_output import print_port_comparison

    if baseline_backends in (["all"], ["none"]):
        baseline_backends = select_backends(None) if baseline_backends == ["all"] else []
    flags = measuring.WorkloadFlags.from_arguments(locals())
    with measuring.exit_on_measurement_errors(), show_progress("bench") as progress:
        backends, frameworks = measuring.split_frameworks(impl, backends, frameworks)
        options = BenchOptions(
            backends=backends,
            workloads=workloads or (),
            engines=engines or (),
            parts=parts or (),
            baseline_backends=baseline_backends,
            device=device,
            quick=quick,
            selection=flags.build_selection(frameworks),
        )
        results = run_benchmarks(options, json_path, progress)
    if results.port:
        tables = [
            (f"{row.workload}: {format_task(row)}", row.measurements) for row in results.comparisons
        ]
        raise typer.Exit(print_port_comparison(results.port, tables, verbose))
    print_bench_results(results, verbose)
    if failures := results.list_failures():
        console.print("\n".join(failures), style="red", soft_wrap=True)
        raise typer.Exit(1)
    measurements = [each for row in results.comparisons for each in row.sinkspec_measurements]
    if results.comparisons and not any(measurement.samples for measurement in measurements):
        exit_with_error("sinkspec supports none of the selected calls")
