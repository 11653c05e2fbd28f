import json
from pathlib import Path


def test_compare_reports_largest_difference(run_command, get_port_source):
    def compare_with(name, other, *other_framework):
        sides = get_port_source("numpy", name), other
        options = ("--op", "sinkhorn", "--within", "1e-7", "--dtype", "float64", "--json", "r.json")
        result = run_command("compare", *sides, "--framework", "numpy", *other_framework, *options)
        rows = json.loads(Path("r.json").read_text())["rows"]
        return result.exit_code, max(row["differences"]["plan"] for row in rows)

    torch_port = get_port_source("torch", "solve_unrolled")
    exit_code, largest = compare_with("solve_by_scaling", torch_port, "--framework", "torch")
    assert (exit_code, 0 < largest < 1e-7) == (0, True)
    exit_code, largest = compare_with("double_eps", "numpy")
    assert (exit_code, largest > 0.1) == (1, True)
