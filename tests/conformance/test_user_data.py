"""`--data` and `--shape`."""

import pickle
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.storage.convention import Convention
from sinkspec.conformance.storage.files import StorageError
from sinkspec.conformance.user_data import UserData, load_user_call
from sinkspec.spec.signatures import SIGNATURES, ArraySpec, Signature

COST = np.random.default_rng(0).random((3, 5, 4))
RECOMMEND_SINKHORN = ("recommend", "--op", "sinkhorn", "--eps", "0.1", "-b", "numpy")


def load_arrays(path, op="sinkhorn", **mapping):
    data = UserData(path=path, array_assignments=[f"{k}={name}" for k, name in mapping.items()])
    return load_user_call(op, data, 0.1 if op == "sinkhorn" else None).arrays


@pytest.mark.parametrize(
    ("saved", "dtype"),
    [
        (np.asfortranarray(COST), "float64"),
        (COST.astype(np.float16), "float16"),
        (COST.astype(">f4"), "float32"),
        ((10 * COST).astype(np.uint8), "float64"),
    ],
)
def test_values_dtype_and_order_are_preserved(tmp_path, saved, dtype):
    np.save(tmp_path / "c.npy", saved)
    np.savez_compressed(tmp_path / "c.npz", any_name=saved)
    for name in ("c.npy", "c.npz"):
        (array,) = load_arrays(tmp_path / name).values()
        assert (array.dtype, array.flags.f_contiguous) == (dtype, saved.flags.f_contiguous)
        np.testing.assert_array_equal(array, saved)


def test_arrays_are_matched_by_name_order_or_mapping(tmp_path):
    save_file({"cost": COST, "a": np.ones(5), "labels": np.arange(3)}, tmp_path / "c.safetensors")
    assert list(load_arrays(tmp_path / "c.safetensors")) == ["cost", "a"]
    np.savez(tmp_path / "pairs.npz", np.zeros(3), np.ones(3))
    arrays = load_arrays(tmp_path / "pairs.npz", "distance_ratio_loss")
    assert (arrays["x"][0], arrays["y"][0]) == (0, 1)
    np.savez(tmp_path / "two.npz", a=COST, other=2 * COST)
    arrays = load_arrays(tmp_path / "two.npz", cost="a")
    assert ((arrays["cost"] == COST).all(), list(arrays)) == (True, ["cost"])


def test_bfloat16_is_widened_exactly(tmp_path):
    import torch
    from safetensors.torch import save_file

    cost = torch.from_numpy(COST).bfloat16()
    save_file({"c": cost}, tmp_path / "c.safetensors")
    np.testing.assert_array_equal(load_arrays(tmp_path / "c.safetensors")["cost"], cost.float())


@pytest.mark.parametrize("name", ["c.npy", "c.npz", "c.safetensors"])
def test_corrupt_file_is_rejected_or_loads(tmp_path, name):
    path = tmp_path / name
    save = {"c.npy": np.save, "c.npz": np.savez_compressed}.get(name)
    save(path, COST) if save else save_file({"cost": COST}, path)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for length in (0, 5, 40, len(content) - 9):
        path.write_bytes(content[:length])
        with pytest.raises(StorageError, match="corrupt"):
            load_arrays(path)
    for offset in [*range(140), *range(len(content) - 100, len(content))]:
        path.write_bytes(content[:offset] + rng.bytes(1) + content[offset + 1 :])
        try:
            assert load_arrays(path)["cost"].ndim >= 2
        except (StorageError, CannotRunError):
            continue


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


@pytest.fixture
def invalid_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("objects.npy", np.array([[FailsWhenUnpickled()]]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(FailsWhenUnpickled()))
    np.savez("two.npz", first=COST, second=COST)
    np.savez("weights.npz", cost=COST, a=np.ones(7))
    np.savez("batched_weights.npz", cost=COST[0], a=np.ones((2, 5)))
    np.save("complex.npy", 1j * COST)
    np.save("large.npy", 1e6 * COST)
    np.save("nan.npy", np.nan * COST)
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("cost.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)}
        np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --shape or --data"),
        (["--data", "objects.npy"], "pickled"),
        (["--data", "pickle.npy"], "corrupt"),
        (["--data", "two.npz"], "no array is named cost"),
        (["--data", "two.npz", "--array", "cost=third"], "no array 'third'"),
        (["--data", "weights.npz"], "a must have shape (..., 5)"),
        (["--data", "batched_weights.npz"], "weights have batch shape (2,)"),
        (["--data", "complex.npy"], "real numbers"),
        (["--data", "large.npy", "--dtype", "float16"], "too large for float16"),
        (["--data", "nan.npy"], "has no solution"),
        (["--data", "huge.npz"], "too large for this machine's memory"),
        (["--data", "[bold]none.safetensors"], "cannot read [bold]none.safetensors: No such file"),
        (["--data", "cost.pt"], "must be a .npy, .npz or .safetensors"),
        (["--shape", "1000000x1000x1000"], "too large for this machine's memory"),
        (["--shape", "3x0"], "positive sizes"),
        (["--shape", "30"], "cost must have shape"),
        (["--shape", "3x4", "--eps", "-1"], "not negative"),
        (["--shape", "3x4", "--op", "cosine_cost"], "accepts no --eps"),
        (["--shape", "3x4", "--dtype", "int8"], "got 'int8'"),
        (["--shape", "3x4", "--device", "tpu"], "no device 'tpu'"),
    ],
)
@pytest.mark.usefixtures("invalid_files")
def test_invalid_arguments(cli, arguments, message):
    result = cli(*RECOMMEND_SINKHORN, *arguments)
    assert result.exit_code == 2
    assert message in result.words


def test_shape_and_data_follow_from_a_new_signature(monkeypatch, tmp_path):
    arrays = ArraySpec("points", ("M", "D")), ArraySpec("labels", ("M",), dtype_kind="int32")
    signature = Signature("new_op", arrays, {}, outputs=(ArraySpec("scores", ("M", "M")),))
    monkeypatch.setitem(SIGNATURES, "new_op", signature)
    generated = load_user_call("new_op", UserData("2x5x3,2x5"), dtype="float64").arrays
    np.savez(tmp_path / "data.npz", **generated)
    for arrays in (generated, load_arrays(tmp_path / "data.npz", "new_op")):
        specs = [(array.shape, array.dtype) for array in arrays.values()]
        assert specs == [((2, 5, 3), "float64"), ((2, 5), "int32")]


@pytest.mark.parametrize(
    ("role", "argument"),
    [("scores", -COST), ("logits", -COST / 0.5), ("gibbs_kernel", np.exp(-COST / 0.5))],
)
def test_file_holds_the_arguments_of_a_declared_port(tmp_path, role, argument):
    convention = Convention(op="sinkhorn", eps=0.5, arguments={"x": role, "keep": "row_mask"})
    mask = np.arange(5) < 4
    for arrays in (
        {"x": argument, "keep": mask},
        {role: argument},
        {"cost": COST},
        {"z": argument},
    ):
        np.savez(tmp_path / "data.npz", **arrays)
        call = load_user_call(
            "sinkhorn", UserData(path=tmp_path / "data.npz"), convention=convention
        )
        np.testing.assert_allclose(call.arrays["cost"], COST)
        np.testing.assert_array_equal(call.arrays.get("a", mask / 4), mask / 4)
        assert ("a" in call.arrays, call.options) == ("keep" in arrays, {"eps": 0.5})


def test_parameter_named_cost_may_hold_logits(tmp_path):
    np.savez(tmp_path / "data.npz", cost=COST)
    convention = Convention(op="sinkhorn", arguments={"cost": "logits"})
    call = load_user_call("sinkhorn", UserData(path=tmp_path / "data.npz"), convention=convention)
    np.testing.assert_array_equal(-call.arrays["cost"] / call.options["eps"], COST)


@pytest.mark.parametrize(("shape", "problem_count"), [("7x2,5x2", 1), ("3x7x2,3x5x2", 3)])
def test_shapes_of_point_sets_are_those_of_the_port(shape, problem_count):
    arguments = {"x": "row_points", "y": "column_points"}
    convention = Convention(op="align", eps=0.5, arguments=arguments)
    call = load_user_call("align", UserData(shape), convention=convention)
    assert call.array_shapes == {"visual": (problem_count, 7, 2), "text": (1, 5, 2)}
