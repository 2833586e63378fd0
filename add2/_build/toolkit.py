"""Finds a CUDA compiler that suits the installed torch."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

NVCC = "nvcc.exe" if sys.platform == "win32" else "nvcc"


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: tuple[int, int]

    @property
    def nvcc(self) -> Path:
        return self.home / "bin" / NVCC


def _output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def _home_of(nvcc: str) -> Path:
    # The nvcc on PATH is often a wrapper script; a dry run prints where the real one lives.
    top = re.search(r"^#\$ TOP=(.*)$", _output_of(nvcc, "--dryrun", "-E", "x.cu"), re.MULTILINE)
    if top and Path(top[1], "bin", NVCC).exists():
        return Path(top[1]).resolve()
    return Path(nvcc).parent.parent


def _homes(major: str) -> Iterator[Path]:
    # An explicit choice hides the system's other toolkits.
    chosen = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if nvcc := shutil.which("nvcc", path=Path(chosen, "bin") if chosen else None):
        yield _home_of(nvcc)
    if not chosen:
        yield Path("/usr/local/cuda")
    for folder in sys.path:
        yield Path(folder, "nvidia", f"cu{major}")


def find(torch_cuda: str) -> Toolkit | None:
    """A toolkit of the same major version as `torch.version.cuda`, if there is one."""
    major = torch_cuda.split(".")[0]
    for home in _homes(major):
        if (home / "bin" / NVCC).exists():
            release = re.search(
                r"release (\d+)\.(\d+)", _output_of(home / "bin" / NVCC, "--version")
            )
            if release and release[1] == major:
                return Toolkit(home, (int(release[1]), int(release[2])))
    return None


def wheels(torch_cuda: str) -> list[str]:
    """NVIDIA's packages that make up a toolkit. Before CUDA 13 they held no nvcc."""
    if int(torch_cuda.split(".")[0]) < 13:
        return []
    parts = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
    return [f"nvidia-{part}=={torch_cuda}.*" for part in parts]
