"""Formats measured values as short text. A missing value is "-"."""

from collections.abc import Sequence

from sinkspec.asv_benches.measurement.results import TaskDescription
from sinkspec.asv_benches.measurement.statistics import Estimate


def format_number(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def select_time_unit(seconds: float, microsecond_symbol: str = "us") -> tuple[float, str]:
    """Returns the factor that converts `seconds` to a convenient unit, and the unit's symbol."""
    if seconds >= 1:
        return 1, "s"
    return (1e3, "ms") if seconds >= 1e-3 else (1e6, microsecond_symbol)


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    factor, unit = select_time_unit(seconds)
    return f"{format_number(seconds * factor)} {unit}"


def format_megabytes(byte_count: float | None) -> str:
    return "-" if byte_count is None else f"{byte_count / 1e6:.1f} MB"


def format_interval(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    value, low, high = map(format_number, estimate)
    return value if low == high == value else f"{value} ({low} to {high})"


def format_time_estimate(estimate: Estimate | None) -> str:
    """A time, and the wider side of its confidence interval as a percentage."""
    if estimate is None:
        return "-"
    value, low, high = estimate
    margin = f" ±{max(high - value, value - low) / value:.0%}" if low < high else ""
    return format_seconds(value) + margin


def format_shape(shape: Sequence[int], separator: str = " × ") -> str:
    return separator.join(f"{size:,}" for size in shape)


def format_problem(task: TaskDescription, separator: str = " x ") -> str:
    """`separator` joins the sizes. The default suits any terminal encoding."""
    parts = [format_shape(task.shape, separator), task.dtype]
    if task.eps is not None:
        parts.append(f"eps {task.eps:g}")
    if task.sweeps:
        parts.append(f"{task.sweeps} sweep{'s' * (task.sweeps != 1)}")
    return ", ".join(parts)


def format_task(task: TaskDescription, separator: str = " x ") -> str:
    kind = "fixed-plan " * (task.grad == "fixed_plan")
    gradients = f", with {kind}gradients" if task.backward else ""
    return f"{task.op}, {format_problem(task, separator)}{gradients}"
