import pytest

from sinkspec.conformance.storage.convention import Convention, Iteration, Parameters, Returns
from sinkspec.conformance.storage.convention_file import format_convention, read_convention
from sinkspec.conformance.storage.files import StorageError

HEADER = 'format = "sinkspec-convention"\nversion = 1\n'
SINKHORN = f'{HEADER}op = "sinkhorn"\n'


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_file_round_trips_with_any_text(tmp_path, encoding, newline):
    convention = Convention(
        op="sinkhorn",
        arguments={"größe": "logits", "args.iterations": "half_sweeps"},
        constants={"mode": 'a "b"\n[c]\x7f\\', "slack": False, "axes": [1, 2], "small": 1e-30},
        constructor=Parameters(arguments={"group": "none"}),
        returns=Returns(outputs={"a b": "log_plan"}, scale="rows"),
        iteration=Iteration(sweeps=2.5),
    )
    text = format_convention(convention, ["a comment\nop = 1"])
    (tmp_path / "c.toml").write_text(text, encoding, newline=newline)
    assert read_convention(tmp_path / "c.toml") == convention


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("op = ", "is not valid TOML"),
        ('op = "sinkhorn"', "must have format 'sinkspec-convention'"),
        (HEADER.replace("1", "2"), "upgrade sinkspec"),
        (HEADER, "op is missing"),
        (f'{HEADER}op = "emd"', 'op must be one of .*, not "emd"'),
        (f"{SINKHORN}sweeps = 3", "unknown key sweeps = 3; the keys are"),
        (f"{SINKHORN}domain.sqare = true", "unknown key domain.sqare = true"),
        (f"{SINKHORN}domain = 3", "domain must be a table, not 3"),
        (f'{SINKHORN}domain.square = "yes"', 'domain.square must be true or false, not "yes"'),
        (f"{SINKHORN}eps = -1", "eps must be a positive number, not -1"),
        (f"{SINKHORN}eps = nan", "eps must be a positive number, not NaN"),
        (f"{SINKHORN}eps = 2020-01-01", 'eps must be a positive number, not "2020-01-01"'),
        (f"{SINKHORN}iteration.sweeps = 2.2", "iteration.sweeps must be a multiple of 0.5.*2.2"),
        (f"{SINKHORN}iteration.sweeps = 100000", "from 1 to 10000, not 100000"),
        (f"{SINKHORN}iteration = {{sweeps = 2, max_sweeps = 3}}", "max_sweeps = 3 contradicts"),
        (f'{SINKHORN}returns.scale = "row"', 'returns.scale must be one of .*, not "row"'),
        (f'{SINKHORN}returns.outputs = ["ignore", "f"]', "leaves nothing to check"),
        (f'{SINKHORN}returns.outputs = ["plan", "plan"]', '"plan" 2 times'),
        (f'{SINKHORN}arguments.x = "score"', 'arguments.x must be one of .*, not "score"'),
        (f'{SINKHORN}arguments.x = "a"', 'arguments must include "cost"'),
        (f'{SINKHORN}arguments.x = "scores"', "eps is missing"),
        (f'{SINKHORN}arguments = {{x = "logits", n = "sweeps"}}', "iteration.sweeps is missing"),
        (f'{SINKHORN}arguments.x = "logits"\nconstants.x = 1', "x is in both"),
        (f'{SINKHORN}reduction = "sum"', 'reduction = "sum" does not apply to sinkhorn'),
        (f"{SINKHORN}deviations.added_constant = 0.5", "at most 0.01, not 0.5"),
    ],
)
def test_wrong_file_is_refused_by_key_and_value(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(StorageError, match=f"c.toml.*{message}"):
        read_convention(tmp_path / "c.toml")
