"""How the build finds its compilers and its torch, and what it compiles for."""

import os
import sys
import venv
from pathlib import Path

import pytest
import torch

from add2._build import recipe, toolkit
from add2._runtime.nvrtc import nearest_target
from support import ROOT, run, run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses shell scripts")


def fake_nvcc(home, release, top=None):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'release {release},'\necho '#$ TOP={top or home}'\n")
    nvcc.chmod(0o755)
    return home


def test_a_wrapper_script_leads_to_the_real_toolkit(tmp_path, monkeypatch):
    real = fake_nvcc(tmp_path / "real", "99.1")
    monkeypatch.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "wrapper", "99.1", top=real)))
    assert toolkit.find("99.0") == toolkit.Toolkit(real, (99, 1))


def test_a_toolkit_of_another_major_version_gives_way_to_nvidias_wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "old", "98.0")))
    assert toolkit.find("99.0") is None
    assert "nvidia-cuda-nvcc==99.0.*" in toolkit.wheels("99.0")
    monkeypatch.syspath_prepend(tmp_path)
    wheel = fake_nvcc(tmp_path / "nvidia" / "cu99", "99.0")
    assert toolkit.find("99.0").home == wheel


def test_without_a_gpu_a_default_list_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    found = toolkit.Toolkit(tmp_path, (13, 0))
    targets = {flag.rpartition("=")[2] for flag in recipe.architecture_flags(found)}
    assert targets == {"sm_80", "sm_90", "sm_100", "sm_120", "compute_90"}
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    assert recipe.architecture_flags(found) == []


def test_the_record_names_each_architecture():
    flags = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"]
    assert recipe.Build(True, [], "", [], flags, []).record["targets"] == ["sm_80", "compute_90"]


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    from torch.utils import cpp_extension

    def with_toolkit(release):
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
        monkeypatch.setattr(torch.version, "cuda", "12.6")
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
        monkeypatch.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "cuda", release)))
        return recipe.prepare(ROOT, tmp_path / "build")

    return with_toolkit


def test_a_toolkit_that_is_too_old_is_refused_at_once(prepare):
    with pytest.raises(RuntimeError, match=r"needs CUDA 12\.5.*is 12\.4"):
        prepare("12.4")


def test_nvcc_is_given_the_chosen_compiler_and_no_second_openmp_is_linked(prepare, monkeypatch):
    monkeypatch.setenv("CXX", "echo g++-13")
    build = prepare("12.6")
    (script,) = (flag.removeprefix("-ccbin=") for flag in build.nvcc_flags if "-ccbin" in flag)
    assert script == os.environ["CXX"] and run(script, "-c") == "g++-13 -c\n"
    assert not any("openmp" in flag for flag in build.cxx_flags + build.link_flags)


def test_a_torch_without_numpy_gets_one_for_the_build():
    said = run_python("""
        from add2._build import backend
        print("numpy" in backend.get_requires_for_build_wheel())
        backend._release = lambda name, real=backend._release: () if name == "numpy" else real(name)
        print("numpy" in backend.get_requires_for_build_wheel())
    """)
    assert said.split() == ["False", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("by_flag", [False, True])
def test_an_empty_target_does_not_borrow_the_torch_on_the_path(by_flag, tmp_path):
    for name in ("target", "throwaway"):
        venv.create(tmp_path / name, symlinks=True)
    (tmp_path / "build.py").write_text(
        f"import sys, importlib.util; sys.path.append({str(ROOT / 'add2')!r})\n"
        "import _build.backend\n"
        "print(importlib.util.find_spec('torch'), any('target' in path for path in sys.path))"
    )
    (tmp_path / "uv").write_text("#!/bin/sh\nthrowaway/bin/python build.py\nexit\n")
    (tmp_path / "uv").chmod(0o755)
    output = run(
        tmp_path / "uv",
        *(["--python", "target"] if by_flag else []),
        cwd=tmp_path,
        PATH=f"{Path(sys.executable).parent}:{os.defpath}",
        VIRTUAL_ENV=None if by_flag else tmp_path / "target",
        PYTHONPATH=None,
    )
    assert output == "None True\n"


@pytest.mark.parametrize(
    ("card", "target"),
    [(89, "sm_89"), (88, "sm_80"), (103, "sm_100"), (121, "sm_120"), (110, "compute_100")],
)
def test_a_card_that_nvrtc_does_not_know_gets_code_that_it_can_load(card, target):
    assert nearest_target(card, [75, 80, 86, 87, 89, 90, 100, 101, 120]) == target
