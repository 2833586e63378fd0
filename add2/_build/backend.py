"""A PEP 517 backend: setuptools, building against the torch that the user already has."""

import shutil
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

from . import environment, toolkit

PYPI_CUDA = "13"

environment.borrow_packages()


def _release(package: str) -> tuple[int, ...]:
    """Major and minor version; empty if not installed."""
    try:
        return tuple(int(part) for part in metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        return ()


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:
    return [] if _release("setuptools") >= (70, 1) else ["setuptools>=70.1"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    missing = get_requires_for_build_sdist()
    if not shutil.which("ninja"):
        missing.append("ninja")
    if not _release("numpy"):  # Importing torch warns without it.
        missing.append("numpy")
    if not _release("torch"):
        # The torch to come is a CUDA build on Linux, and there is no second chance to ask for nvcc.
        if sys.platform == "linux" and not toolkit.find(PYPI_CUDA):
            missing.append("cuda-toolkit[nvcc,cccl]")  # torch pins its version.
        return [*missing, "torch>=2.11"]
    if _release("torch") < (2, 11):
        raise RuntimeError(f"add2 needs torch 2.11 or later, but found {metadata.version('torch')}")

    import torch

    if torch.version.cuda and not toolkit.find(torch.version.cuda):
        missing += toolkit.wheels(torch.version.cuda)
    return missing


get_requires_for_build_editable = get_requires_for_build_wheel


def _from_setuptools(hook: str) -> Callable[..., str]:
    def run(*args: Any, **kwargs: Any) -> str:
        from setuptools import build_meta  # Not importable until the requirements are installed.

        return str(getattr(build_meta, hook)(*args, **kwargs))

    return run


build_sdist = _from_setuptools("build_sdist")
build_wheel = _from_setuptools("build_wheel")
build_editable = _from_setuptools("build_editable")
prepare_metadata_for_build_wheel = _from_setuptools("prepare_metadata_for_build_wheel")
prepare_metadata_for_build_editable = _from_setuptools("prepare_metadata_for_build_editable")
