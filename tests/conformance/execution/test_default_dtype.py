"""A port that switches on 64-bit mode changes the dtype of every other array in the program."""

import json
from pathlib import Path

import pytest

ENABLE_X64 = 'jax.config.update("jax_enable_x64", True)'
PORT = """
import jax
{at_import}

def compute_loss(x, y):
    {in_call}
    return jax.nn.softplus(x - y).mean()
"""


@pytest.mark.parametrize(
    ("at_import", "in_call", "expected_outcomes"),
    [
        (ENABLE_X64, "", [("import", "fail"), ("distance_ratio_loss/one-pair", "pass")]),
        ("", ENABLE_X64, [("distance_ratio_loss/one-pair", "fail")]),
    ],
)
def test_enabling_x64_fails(run_command, at_import, in_call, expected_outcomes):
    Path("port.py").write_text(PORT.format(at_import=at_import, in_call=in_call))
    port = ("--impl", "port.py:compute_loss", "--op", "distance_ratio_loss", "--framework", "jax")
    selection = ("--case", "one-pair", "--dtype", "float64", "--grad", "none")
    result = run_command("check", *port, *selection, "--json", "r.json")
    tests = json.loads(Path("r.json").read_text())["verdicts"]
    assert [(test["case"], test["outcome"]) for test in tests] == expected_outcomes
    assert (result.exit_code, tests[0]["faults"]) == (1, ["changed global state"])
    assert "jax_enable_x64" in result.output
