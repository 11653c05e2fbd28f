from pathlib import Path

import pytest

LOSS = ("--op", "distance_ratio_loss", "--framework", "numpy")
VALID_FILE = """\
format = "sinkspec-known-failures"
version = 1
[[failure]]
case = "*/table"
reason = "we use the mean"
"""


@pytest.mark.parametrize(
    ("name", "condition", "exit_code", "message"),
    [
        ("compute_mean_loss", 'when = "numpy>=2"', 0, "known failure"),
        ("compute_mean_loss", 'when = "numpy<2"', 1, "divided by the element count"),
        ("compute_loss", "", 1, "passes, but is listed as failing: we use the mean"),
    ],
)
def test_known_failures_are_strict(
    run_command, get_port_source, name, condition, exit_code, message
):
    Path("known.toml").write_text(VALID_FILE + condition, encoding="utf-8-sig", newline="\r\n")
    port = get_port_source("numpy", name)
    result = run_command("check", "--impl", port, *LOSS, "--known-failures", "known.toml")
    assert (result.exit_code, message in result.output) == (exit_code, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = = 1", "is not valid TOML"),
        (VALID_FILE.replace("= 1", "= 2"), "upgrade sinkspec"),
        (VALID_FILE.replace("reason", "why"), "failure 1: unknown key 'why'"),
        (VALID_FILE.replace("*/table", "tabel"), "no case matches 'tabel'"),
        (VALID_FILE.replace("we use the mean", ""), "the entry needs a reason"),
        (VALID_FILE.replace("[[failure]]", "[failure]"), "[[failure]] tables"),
        (VALID_FILE + 'when = "<2"', "when must be a package and a version range"),
    ],
)
def test_invalid_file_is_rejected(assert_rejected, text, message):
    Path("known.toml").write_text(text)
    assert_rejected(["check", "--known-failures", "known.toml"], message)
