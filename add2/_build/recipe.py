"""The sources and flags, for setup.py and add2.jit alike."""

import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from . import toolkit

WINDOWS = sys.platform == "win32"

# No contraction of a * b + c into one rounding: functors say where they want that. No errno or
# traps either, which would keep loops from being vectorised.
ENGINE_CXX_FLAGS = (
    ["/O2", "/fp:precise", "/bigobj", "/DNOMINMAX"]
    if WINDOWS
    else ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fvisibility=hidden"]
)  # fmt: skip

# Splitting lets the kernels of one file be optimised in parallel.
ENGINE_NVCC_FLAGS = ["-O2", "--split-compile=0"]
if not WINDOWS:
    ENGINE_NVCC_FLAGS.append("-Xcompiler=-fvisibility=hidden")

# at::parallel_for is compiled into its caller, and is serial without this.
OPENMP_FLAGS = {"win32": ["/openmp"], "darwin": []}.get(sys.platform, ["-fopenmp"])

# Virtual architecture: the real ones assembled from it. Each key is a fifth of the build's time,
# which is why sm_75 is compiled only when it is present or asked for.
DEFAULT_ARCHITECTURES = {80: [80], 90: [90, 100, 120]}


@dataclass(frozen=True)
class Build:
    with_cuda: bool
    sources: list[str]
    include_dir: str
    cxx_flags: list[str]
    nvcc_flags: list[str]
    link_flags: list[str]

    @property
    def summary(self) -> str:
        return "the CPU and CUDA back ends" if self.with_cuda else "the CPU back end"

    @property
    def record(self) -> dict[str, str | None]:
        """What must still be true of torch when the binary is loaded."""
        cuda = torch.version.cuda if self.with_cuda else None
        return {"torch": str(torch.__version__), "cuda": cuda}


def architecture_flags(found: toolkit.Toolkit) -> list[str]:
    """Empty where torch can choose: by TORCH_CUDA_ARCH_LIST, or else by the visible GPUs."""
    if os.environ.get("TORCH_CUDA_ARCH_LIST") or torch.cuda.device_count() > 0:
        return []
    newest = 120 if found.version >= (12, 8) else 90
    flags = [
        f"-gencode=arch=compute_{virtual},code=sm_{real}"
        for virtual, reals in DEFAULT_ARCHITECTURES.items()
        for real in reals
        if real <= newest
    ]
    return [*flags, "-gencode=arch=compute_90,code=compute_90"]


def _cudart_flags(found: toolkit.Toolkit, build_dir: Path) -> list[str]:
    """NVIDIA's wheels cannot hold the symbolic link that -lcudart looks for."""
    versioned = found.home / "lib" / f"libcudart.so.{found.version[0]}"
    if not versioned.exists() or versioned.with_name("libcudart.so").exists():
        return []
    link = build_dir.resolve() / "cudart" / "libcudart.so"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(versioned)
    return [f"-L{link.parent}"]


def prepare(root: Path, build_dir: Path) -> Build:
    """Chooses the back ends, and points torch's extension builder at the toolkit."""
    from torch.utils import cpp_extension

    found = toolkit.find(torch.version.cuda) if torch.version.cuda else None
    if torch.version.cuda and not found:
        warnings.warn(
            f"add2: found no nvcc for CUDA {torch.version.cuda}, so there will be no GPU kernels. "
            "Install that CUDA toolkit, or set CUDA_HOME.",
            stacklevel=2,
        )
    # The .cu files take longest, and ninja starts with the first.
    sources = sorted(root.glob("kernel/*.cu")) if found else []
    sources += sorted(root.glob("kernel/*.cpp"))
    cxx_flags, nvcc_flags, link_flags = [*ENGINE_CXX_FLAGS, *OPENMP_FLAGS], [], []
    if not WINDOWS:
        link_flags += OPENMP_FLAGS
    if found:
        cpp_extension.CUDA_HOME = str(found.home)
        cxx_flags.append("-DADD2_WITH_CUDA")
        nvcc_flags = [*ENGINE_NVCC_FLAGS, "--threads=0", "-Xfatbin=-compress-all", *architecture_flags(found)]
        link_flags += _cudart_flags(found, build_dir)
    return Build(
        with_cuda=found is not None,
        sources=[source.as_posix() for source in sources],
        include_dir=str((root / "include").resolve()),
        cxx_flags=cxx_flags,
        nvcc_flags=nvcc_flags,
        link_flags=link_flags,
    )
