"""The geometry of the charts. Positions are percentages, so that a chart fits any width."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sinkspec.asv_benches.commands.bench.results import CurvePoint
from sinkspec.asv_benches.formatting import select_time_unit
from sinkspec.asv_benches.measurement.results import Measurement

_OPACITY_LEVEL_COUNT = 24


class LogAxis(NamedTuple):
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Iterable[float]) -> "LogAxis":
        """From a power of ten below the values to one above them."""
        exponents = [math.log10(value) for value in values] or [0]
        return cls(10.0 ** math.ceil(min(exponents) - 1), 10.0 ** math.floor(max(exponents) + 1))

    def get_position(self, value: float) -> float:
        """A value outside the axis is clamped to it."""
        clamped = min(max(value, self.low), self.high)
        return round(100 * math.log(clamped / self.low) / math.log(self.high / self.low), 1)

    def get_distinct_positions(self, values: Iterable[float]) -> list[float]:
        return sorted(set(map(self.get_position, values)))

    def get_ticks(self) -> list[float]:
        first, last = (round(math.log10(limit)) for limit in self)
        return [10.0**exponent for exponent in range(first, last + 1, 1 + (last - first) // 6)]


def format_time_tick(seconds: float) -> str:
    factor, unit = select_time_unit(seconds, "µs")
    return f"{seconds * factor:g} {unit}"


def get_series_name(measurement: Measurement) -> str:
    return measurement.backend if measurement.is_sinkspec else "baseline"


def build_time_axis(measurements: Iterable[Measurement]) -> LogAxis:
    return LogAxis.from_values(time for each in measurements for time in each.seconds or ())


class Marker(NamedTuple):
    x: float
    y: float
    """From the top."""
    measurement: Measurement


class CurveChart(NamedTuple):
    x_axis: LogAxis
    y_axis: LogAxis
    x_ticks: list[float]
    series: dict[str, list[Marker]]


def build_curve_chart(points: Sequence[CurvePoint]) -> CurveChart:
    """Each backend's default call and the fastest correct baseline, along one curve."""
    fastest: dict[tuple[str, float], Measurement] = {}
    for point in sorted(points, key=lambda point: point.x):
        for measurement in sorted(point.measurements, key=lambda each: each.median_seconds):
            if measurement.seconds:
                fastest.setdefault((get_series_name(measurement), point.x), measurement)
    x_ticks = [point.x for point in points]
    x_axis = LogAxis(min(x_ticks) / 1.4, max(x_ticks) * 1.4)
    y_axis = LogAxis.from_values(each.median_seconds for each in fastest.values())
    series: dict[str, list[Marker]] = {}
    for (name, x), measurement in fastest.items():
        y = 100 - y_axis.get_position(measurement.median_seconds)
        series.setdefault(name, []).append(Marker(x_axis.get_position(x), y, measurement))
    return CurveChart(x_axis, y_axis, x_ticks, series)


def build_heat_map(matrix: Any, opaque_value: float | None = None) -> dict[float, str]:
    """One SVG path of unit squares for each opacity. By default the maximum is opaque."""
    values = np.nan_to_num(np.array(matrix, float))
    fractions = np.clip(values / (opaque_value or values.max() or 1), 0, 1)
    levels = np.rint(_OPACITY_LEVEL_COUNT * fractions).astype(int)
    return {
        round(level / _OPACITY_LEVEL_COUNT, 3): "".join(
            f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(levels == level)
        )
        for level in np.unique(levels[levels > 0]).tolist()
    }


def build_patch_maps(plan: Any) -> list[dict[float, str]]:
    """A heat map of a square image's patches for each column. A patch's whole mass is opaque."""
    side = math.isqrt(len(plan))
    columns = np.transpose(plan)
    return [build_heat_map(np.reshape(each, (side, side)), 1 / len(plan)) for each in columns]


def format_colour(rgb: Sequence[float]) -> str:
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()
