"""From measurements to a ranking, with a winner or a tie."""

import math
from collections.abc import Sequence
from typing import Literal

from sinkspec.asv_benches.commands.recommend.results import RankedMeasurement, RecommendResults
from sinkspec.asv_benches.commands.recommend.snippet import build_snippet
from sinkspec.asv_benches.measurement.results import Measurement, TaskDescription
from sinkspec.asv_benches.measurement.statistics import Estimate, estimate_ratio
from sinkspec.asv_benches.measurement.task import Task

# Runs differ by more than one run's interval shows, so a smaller ratio of times is a tie.
TIE_RATIO = 1.15


def select_fastest(measurements: Sequence[Measurement]) -> list[Measurement]:
    """The fastest of the timed `measurements` and those that tie with it, in their given order."""
    if len(measurements) < 2:
        return list(measurements)
    fastest = min(measurements, key=lambda measurement: measurement.median_seconds)
    return [m for m in measurements if estimate_ratio(m.samples, fastest.samples).low <= TIE_RATIO]


def _count_break_even_calls(
    compiled: Measurement, compile_seconds: float, ranking: Sequence[Measurement]
) -> int | Literal["never"] | None:
    def get_configuration(measurement: Measurement) -> tuple[str | None, ...]:
        return measurement.library, measurement.variant, measurement.backend, measurement.device

    for eager in ranking:
        is_same = get_configuration(eager) == get_configuration(compiled)
        if is_same and eager.mode == "eager" != compiled.mode:
            if estimate_ratio(eager.samples, compiled.samples).low <= 1:
                return "never"
            saved_seconds = eager.median_seconds - compiled.median_seconds
            return max(1, math.ceil(compile_seconds / saved_seconds))
    return None


def _add_rank_fields(measurement: Measurement, ranking: Sequence[Measurement]) -> RankedMeasurement:
    compile_seconds = max(0.0, (measurement.first_call_seconds or 0) - measurement.median_seconds)
    relative_time = Estimate.from_exact(1)
    if measurement is not ranking[0]:
        relative_time = estimate_ratio(measurement.samples, ranking[0].samples)
    return RankedMeasurement(
        **vars(measurement),
        compile_seconds=compile_seconds,
        relative_time=relative_time,
        break_even_calls=_count_break_even_calls(measurement, compile_seconds, ranking),
    )


def _format_label(measurement: Measurement) -> str:
    return f"{measurement.name} on {measurement.device}"


def rank_measurements(
    task: Task,
    measurements: Sequence[Measurement],
    device_names: dict[str, str],
    backend: str | None = None,
    snippet: str | None = None,
) -> RecommendResults:
    """`measurements` are in order of preference, which decides the choice within a tie.

    For a port, the choice is limited to its `backend`, and `snippet` is its replacement.
    """
    timed = [measurement for measurement in measurements if measurement.samples]
    ranking = sorted(timed, key=lambda measurement: measurement.median_seconds)
    fastest = select_fastest(timed)
    eligible = [each for each in timed if each.is_sinkspec and backend in (None, each.backend)]
    choice = next(iter(select_fastest(eligible)), None)
    return RecommendResults(
        task=TaskDescription.from_task(task),
        device_names=device_names,
        ranking=[_add_rank_fields(measurement, ranking) for measurement in ranking],
        unranked=[measurement for measurement in measurements if not measurement.samples],
        fastest=list(map(_format_label, fastest)),
        is_tie=len(fastest) > 1,
        choice=_format_label(choice) if choice else None,
        snippet=(snippet or build_snippet(task, choice)) if choice else None,
    )
