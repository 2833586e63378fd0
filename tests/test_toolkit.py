"""How the build finds nvcc, and what it compiles for."""

import sys

import pytest
import torch

from add2._build import recipe, toolkit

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
