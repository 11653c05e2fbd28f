from pathlib import Path


def read_table_body(path):
    return Path(path).read_text().splitlines()[2:]


def test_wrong_library_gradients_are_diagnosed(run_command):
    solvers = ("--rival", "pot.solve_envelope/jax", "--rival", "geomloss.solve/torch")
    run_command("rivals", *solvers, "--case", "wide", "--dtype", "float64", "--markdown", "r.md")
    assert read_table_body("r.md") == [
        "| pot.solve_envelope/jax | 1 | 0 | 0 | 0 of 1 | the gradient is half the true one |",
        "| geomloss.solve/torch | 1 | 0 | 0 | 0 of 1 | the gradient is twice the true one |",
    ]


def test_reported_failure_differs_from_silent_failure(run_command):
    solvers = ("--rival", "ott.*", "--rival", "pot.solve_batch/numpy", "--level", "full")
    cases = ("--case", "uneven", "--case", "eps-1e-4", "--dtype", "float64")
    run_command("rivals", *solvers, *cases, "--markdown", "r.md")
    value_counts = [row.split(" | ")[1:4] for row in read_table_body("r.md")]
    assert value_counts == [["1", "0", "1"], ["1", "1", "0"]]
