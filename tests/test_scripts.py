"""The examples and the benchmarks run, and say what they should."""

import json
import re
import sys

import pytest
import torch

from add2._build import toolkit
from support import ROOT, run, run_python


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


@pytest.mark.parametrize("how", [[], ["--fuse"]])
@pytest.mark.slow
def test_training_follows_the_closed_form(how, device):
    first, last = map(
        float,
        re.findall(
            r"loss (\S+)", script("examples/train.py", "--steps", 150, "--device", device, *how)
        ),
    )
    assert first == pytest.approx(2e6, rel=0.01)
    assert last / first == pytest.approx(0.98 ** (2 * 149), rel=1e-4)


@pytest.mark.build
def test_a_separate_extension_builds_on_the_installed_headers(tmp_path):
    output = script(
        "examples/extension/build_and_run.py", cwd=tmp_path, TORCH_EXTENSIONS_DIR=tmp_path
    )
    assert output.count("distance works") == 1 + torch.cuda.is_available()


def test_self_check():
    assert "add on cpu: ok" in run(sys.executable, "-m", "add2")


@pytest.mark.slow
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


@pytest.mark.slow
def test_sweep(device):
    sweep = ["benchmarks/sweep.py", "--device", device, "--count", 12, "--largest", 16]
    table = script(*sweep)
    assert "Geometric mean of 12 cases" in table
    worst = re.search(r"\| (\w+ .* \+ .*?) +\|", table)[1]
    assert "Geometric mean of 1 cases" in script(*sweep, "--only", worst)


@pytest.mark.slow
def test_host_arrays_with_numbas_simulator():
    pytest.importorskip("numba")
    table = script(
        "benchmarks/host_arrays.py", "--size", 200, "--device", "cpu", NUMBA_ENABLE_CUDASIM=1
    )
    assert "Numba explicit" in table and "Numba implicit" in table


@pytest.mark.slow
def test_fine_tuning_ends_in_equal_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "is", "of"]
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2}
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        tmp_path
    )
    said = script("examples/finetune.py", "--model", tmp_path, "--steps", 8)
    assert re.fullmatch(r"eager: .* (loss .*)\nadd2: .* \1\nThe weights are equal.\n", said)


def test_the_fused_language_model():
    pytest.importorskip("transformers")
    assert script("examples/fused_llm.py").count("equal logits") == 1


@pytest.mark.build
@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_two_files_are_a_whole_extension(tmp_path):
    code = """
        import torch
        from torch.utils.cpp_extension import load
        module = load(name="add2", extra_include_paths=["include"],
                      sources=["kernel/add2.cpp", "kernel/add2_kernel.cu"])
        c, a, b = torch.randn(3, 1000, device="cuda" if torch.cuda.is_available() else "cpu")
        module.torch_launch_add2(c, a, b, 1000)
        print(torch.equal(c, a + b))
    """
    chosen = {} if torch.cuda.is_available() else {"TORCH_CUDA_ARCH_LIST": "9.0"}
    home = toolkit.find(torch.version.cuda).home  # torch guesses wrong if nvcc is a wrapper.
    output = run_python(code, TORCH_EXTENSIONS_DIR=tmp_path, CUDA_HOME=home, **chosen)
    assert output.endswith("True\n")


@pytest.mark.slow
def test_models(device):
    pytest.importorskip("transformers")
    options = ["--device", device, "--batches", 1, "--seconds", 0]
    assert script("benchmarks/models.py", "--models", "BERT", *options).count("BERT, batch 1") == 1
