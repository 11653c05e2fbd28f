"""Renders records as one HTML page, which has no script and fetches nothing."""

from collections.abc import Collection, Mapping
from pathlib import Path

import jinja2

from sinkspec.asv_benches import formatting
from sinkspec.asv_benches.commands.bench import targets
from sinkspec.conformance.storage.files import StorageError
from sinkspec.report import charts, sources, summary
from sinkspec.report.check_view import CheckView
from sinkspec.report.plan_results import PlanResults, PlanResultsV1
from sinkspec.report.sources import Record

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals |= {
    "CheckView": CheckView,
    "charts": charts,
    "formatting": formatting,
    "summary": summary,
    "get_format_name": sources.get_format_name,
    "TARGET_TITLES": targets.TITLES,
}
# Raised by fields that have the right types but contradict each other.
_INCONSISTENCY_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    jinja2.UndefinedError,
)


def _render_records(records: Collection[Record]) -> str:
    plans = [record for record in records if isinstance(record, PlanResults)]
    return _environment.get_template("page.html").render(
        machines=sources.group_by_machine(records),
        plan_results=min(plans, key=lambda each: isinstance(each, PlanResultsV1), default=None),
    )


def render_page(records: Mapping[Path, Record]) -> str:
    try:
        return _render_records(records.values())
    except _INCONSISTENCY_ERRORS:
        for path, record in records.items():
            try:
                _render_records([record])
            except _INCONSISTENCY_ERRORS as error:
                raise StorageError(f"{path} is corrupt: {type(error).__name__}: {error}") from error
        raise
