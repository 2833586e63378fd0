"""The examples and the benchmarks run, and say what they should."""

import json
import re
import sys

import pytest
import torch

from support import ROOT, run


def script(path, *arguments, **options):
    return run(sys.executable, ROOT / path, *arguments, **options)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("tutorial_add", "torch's bits"),
        ("sigmoid", "0.2500"),
        ("numpy_arrays", "59999997"),
        ("gpu_arrays", "7. 7. 7."),
    ],
)
def test_example(name, said):
    assert said in script(f"examples/{name}.py")


def test_training_follows_the_closed_form(device):
    first, last = map(
        float,
        re.findall(r"loss (\S+)", script("examples/train.py", "--steps", 150, "--device", device)),
    )
    assert first == pytest.approx(2e6, rel=0.01)
    assert last / first == pytest.approx(0.98 ** (2 * 149), rel=1e-4)


def test_a_separate_extension_builds_on_the_installed_headers(tmp_path):
    output = script(
        "examples/extension/build_and_run.py", cwd=tmp_path, TORCH_EXTENSIONS_DIR=tmp_path
    )
    assert output.count("distance works") == 1 + torch.cuda.is_available()


def test_self_check():
    assert "add on cpu: ok" in run(sys.executable, "-m", "add2")


def test_compare(device, tmp_path):
    pytest.importorskip("matplotlib")
    data, picture = tmp_path / "results.json", tmp_path / "plot.png"
    options = ["--device", device, "--peers", "cupy", "--json", data, "--plot", picture]
    table = script(
        "benchmarks/compare.py",
        "--cases",
        "2^20 fp32, out=",
        "layouts: fp32 + bf16",
        "fused: a*a",
        *options,
    )
    rows = json.loads(data.read_text())["rows"]
    assert [row["group"] for row in rows] == ["one call", "layouts", "fused"]
    assert all(row["case"] in table and min(row["microseconds"].values()) > 0 for row in rows)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_sweep(device):
    sweep = ["benchmarks/sweep.py", "--device", device, "--count", 12, "--largest", 16]
    table = script(*sweep)
    assert "Geometric mean of 12 cases" in table
    worst = re.search(r"\| (\w+ .* \+ .*?) +\|", table)[1]
    assert "Geometric mean of 1 cases" in script(*sweep, "--only", worst)


def test_host_arrays_with_numbas_simulator():
    pytest.importorskip("numba")
    table = script(
        "benchmarks/host_arrays.py", "--size", 300, "--device", "cpu", NUMBA_ENABLE_CUDASIM=1
    )
    assert "Numba explicit" in table and "Numba implicit" in table


def test_models():
    pytest.importorskip("torchvision")
    table = script("benchmarks/models.py", "--models", "ResNet-50", "--batches", 2, "--seconds", 0)
    assert table.count("ResNet-50, batch 2") == 1
