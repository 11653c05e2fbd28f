import json
import re
from dataclasses import dataclass

import numpy as np
import pytest

from sinkspec.conformance.storage.check_results import MeasuredError, Outcome
from sinkspec.conformance.storage.codec import Count, declare_field
from sinkspec.conformance.storage.files import StorageError
from sinkspec.conformance.storage.formats import Format


@dataclass
class Record:
    rows: list[float | None]
    counts: dict[Outcome, Count]
    error: MeasuredError
    note: str | None = declare_field("stored_note", omit_if_none=True)


FORMAT = Format("ours", 1, Record)
STORED = {
    "format": "ours",
    "version": 1,
    "rows": [1.5, None],
    "counts": {"pass": 2},
    "error": [1, 2],
}


def encode_changed(**changes):
    return json.dumps(STORED | changes).encode()


def test_record_round_trip(tmp_path):
    path = tmp_path / "file.json"
    record = Record(np.array([1.5, np.nan]), {Outcome.PASS: 2}, MeasuredError(1, 2))
    FORMAT.write_record(path, record)
    assert json.loads(path.read_text()) == STORED
    loaded = FORMAT.read_record(path)
    assert (loaded.rows, loaded.error.bound, loaded.note) == ([1.5, None], 2, None)
    assert next(iter(loaded.counts)) is Outcome.PASS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": "ours", "version": 1, "rows"', "is not valid JSON"),
        (b"[]", "has no key 'format'"),
        (b"\xff\xfe", "is not UTF-8"),
        (b'{"format": "ours", "version": 1}', "rows is missing"),
        (encode_changed(format="theirs"), "must have format 'ours'"),
        (encode_changed(version=2), "upgrade sinkspec"),
        (encode_changed(version=True), "positive integer version"),
        (encode_changed(rows=[1, "2"]), 'rows[1] must be a number or null, not "2"'),
        (encode_changed(counts={"pass": -1}), "counts.pass must be a non-negative integer, not -1"),
        (encode_changed(counts={"ok": 1}), 'a key of counts must be one of "pass"'),
        (encode_changed(error=[1]), "error must be an array of 2 items"),
        (encode_changed(stored_note=3), "stored_note must be a string or null, not 3"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, content, message):
    (path := tmp_path / "file.json").write_bytes(content)
    with pytest.raises(StorageError, match=re.escape(message)):
        FORMAT.read_record(path)
