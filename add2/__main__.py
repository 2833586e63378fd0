"""`python -m add2`: what was built, and whether it works. `python -m add2 run`: see _run.py."""

import platform
import re
import sys
from pathlib import Path

import torch

from . import __version__, add
from ._extension import C, built_with
from ._run import run


def _check(device: str) -> str:
    """One add with a broadcast, an offset and mixed dtypes."""
    a = torch.randn(1 + 1000 * 1001, device=device)[1:].view(1000, 1001)
    b = torch.randn(1001, dtype=torch.bfloat16, device=device)
    try:
        return "ok" if torch.equal(add(a, b), a + b) else "FAILED: the result differs from torch's"
    except RuntimeError as error:
        return f"FAILED: {error}"


def _capability(target: str) -> str:
    """nvcc's sm_90 is machine code for 9.0. Its compute_90 is PTX, which later GPUs can compile."""
    number = re.sub(r"(\d+)(\d)", r"\1.\2", target.partition("_")[2])
    return number if target.startswith("sm") else f"{number}+PTX"


def main() -> int:
    print(f"add2 {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    try:
        architectures = C.cuda_architectures
    except ImportError as error:
        print(error)
        return 1
    print(f"CPU back end: {C.cpu_isa()}, {torch.get_num_threads()} threads")
    if architectures is None:
        print("CUDA back end: not built")
    else:
        listed = ", ".join(map(_capability, built_with(Path(C.__file__))["targets"]))
        print(f"CUDA back end: CUDA {torch.version.cuda}, compiled for compute capability {listed}")

    devices = {"cpu": "cpu"}
    for index in range(torch.cuda.device_count() if architectures else 0):
        devices[f"cuda:{index}"] = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
    verdicts = {label: _check(device) for device, label in devices.items()}
    for label, verdict in verdicts.items():
        print(f"add on {label}: {verdict}")
    return int(set(verdicts.values()) != {"ok"})


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    elif sys.argv[1:]:
        sys.exit("usage: python -m add2 [run ...]; see python -m add2 run --help")
    else:
        sys.exit(main())
