"""`sinkspec recommend`: ranks the installed backends, and a port, on a user's problem."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from sinkspec.cli import measuring, port_options, problem_options
from sinkspec.cli.common import exit_with_error, show_progress

if TYPE_CHECKING:
    from sinkspec.asv_benches.commands.recommend.results import RecommendResults


class RecommendCommand(TyperCommand):
    """Lets `--grad` omit its value, which Typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        completed = [
            "--grad=exact" if argument == "--grad" and following.startswith("-") else argument
            for argument, following in zip(args, [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(ctx, completed)


def run_recommend(
    op: measuring.OpOption = None,
    shape: problem_options.ShapeOption = None,
    data_path: problem_options.DataOption = None,
    array_assignments: problem_options.ArrayOption = None,
    eps: problem_options.EpsOption = None,
    dtype: problem_options.DataDtypeOption = None,
    tol: measuring.TolOption = None,
    sweeps: measuring.SweepsOption = None,
    grad: Annotated[
        str | None,
        typer.Option(
            metavar="[KIND]",
            help="Time the gradient too: exact (the default) or fixed_plan. With --impl, the "
            "port's gradient, which may also be objective or none.",
        ),
    ] = None,
    impl: port_options.ImplOption = None,
    convention_path: port_options.ConventionOption = None,
    frameworks: measuring.FrameworksOption = None,
    backends: measuring.BackendsOption = None,
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda; by default both, or cpu with --impl.")
    ] = None,
    with_baselines: Annotated[
        bool, typer.Option("--rivals", help="Rank other libraries and naive loops too.")
    ] = False,
    time_limit: Annotated[float, typer.Option(min=5, max=1e6, help="In seconds.")] = 110,
    json_path: measuring.JsonOption = None,
) -> None:
    """Run your problem on each backend, engine, mode and device, and rank the correct results.

    With --impl, check your own function, and time it beside the call that replaces it.
    Exit status: 0 a recommendation, 1 --impl or every candidate was wrong, 2 could not run.
    """
    from sinkspec.asv_benches.commands.recommend import run
    from sinkspec.asv_benches.commands.recommend.port_comparison import ComparisonOptions
    from sinkspec.asv_benches.commands.recommend.results import FORMAT
    from sinkspec.asv_benches.measurement.frameworks import select_backends
    from sinkspec.conformance.storage import files

    if impl is None and shape is None and data_path is None:
        exit_with_error("pass either --shape or --data, or your own function as --impl")
    flags = measuring.WorkloadFlags.from_arguments(locals())
    with measuring.exit_on_measurement_errors():
        backends, frameworks = measuring.split_frameworks(impl, backends, frameworks)
        backends = select_backends(backends)
        if json_path:
            files.require_writable(json_path)
        selection = flags.build_selection(frameworks)
        with show_progress("recommend") as progress:
            if selection.port:
                baseline_backends = backends if with_baselines else ()
                options = ComparisonOptions(
                    backends, (), baseline_backends, device or "cpu", time_limit
                )
                results = run.recommend_replacement(selection, options, progress)
            else:
                (task,) = selection.build_tasks({}).values()
                task = task.to_backward() if grad else task
                results = run.recommend_backend(
                    task, backends, device, with_baselines, time_limit, progress
                )
        try:
            if json_path:
                FORMAT.write_record(json_path, results)
        finally:
            exit_status = _print_results(results)
    raise typer.Exit(exit_status)


def _print_results(results: "RecommendResults") -> int:
    """Returns the exit status."""
    from sinkspec.asv_benches.formatting import format_task
    from sinkspec.asv_benches.measurement.results import Status
    from sinkspec.cli.bench_output import print_recommendation
    from sinkspec.cli.port_output import print_port_comparison

    if results.port:
        rankings = filter(None, [results, results.backward])
        tables = [(format_task(each.task), [*each.ranking, *each.unranked]) for each in rankings]
        return print_port_comparison(results.port, tables)
    print_recommendation(results)
    if not results.choice and not any(each.status is Status.WRONG for each in results.unranked):
        exit_with_error("none of sinkspec's candidates could be timed")
    return int(not results.choice)
