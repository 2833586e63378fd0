"""Finds the environment that add2 is being installed into, which build isolation hides."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

_DESCRIBE = """
import json, sys, sysconfig
print(json.dumps([sys.implementation.cache_tag, sys.path[1:], sysconfig.get_path("scripts")]))
"""
_PYTHON = Path("Scripts", "python.exe") if sys.platform == "win32" else Path("bin", "python")


def _named_by_frontend() -> Iterator[Path]:
    """What `uv pip install --python X` or `X -m build` was started with, in their order of choice.

    They tell a build nothing of it, so on Linux it is read off their own process.
    """
    frontend = Path("/proc", str(os.getppid()))
    with suppress(OSError):
        words = os.fsdecode((frontend / "cmdline").read_bytes()).replace("=", "\0").split("\0")
        entries = os.fsdecode((frontend / "environ").read_bytes()).split("\0")
        variables = dict(entry.partition("=")[::2] for entry in entries)
        folder = (frontend / "cwd").resolve()
        named = [words[0]] if Path(words[0]).name.startswith("python") else []
        named += [value for flag, value in pairwise(words) if flag in ("--python", "-p")]
        named += [variables.get(name, "") for name in ("UV_PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX")]
        if "--system" not in words:
            named += [str(parent / ".venv") for parent in (folder, *folder.parents)]
        for name in filter(None, named):
            path = Path(shutil.which(name, path=variables.get("PATH")) or folder / name)
            yield path / _PYTHON if path.is_dir() else path


def _interpreters() -> Iterator[Path]:
    """The first that exists, and is this version of Python, is the target."""
    if chosen := os.environ.get("ADD2_PYTHON"):
        if not Path(chosen).is_file():
            raise FileNotFoundError(f"ADD2_PYTHON names no interpreter: {chosen}")
        yield Path(chosen)
        return
    is_pip = "PIP_BUILD_TRACKER" in os.environ and "pip-build-env" not in sys.prefix
    if is_pip or importlib.util.find_spec("torch"):
        yield Path(sys.executable)  # pip runs the build on the target's own interpreter.
    yield from _named_by_frontend()
    # uv and `python -m build` put their throw-away environment in front of the active one.
    folders = (Path(folder) for folder in os.get_exec_path())
    yield from (x / _PYTHON.name for x in folders if x != Path(sys.executable).parent)


def borrow_packages() -> None:
    """Makes the target's packages importable."""
    # pip hides them with these two variables.
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE")
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    for python in filter(Path.is_file, _interpreters()):
        done = subprocess.run(
            [python, "-c", _DESCRIBE], env=variables, capture_output=True, check=False
        )
        if done.returncode != 0:
            continue
        tag, paths, scripts = json.loads(done.stdout.splitlines()[-1])
        if tag == sys.implementation.cache_tag:
            sys.path += [path for path in paths if path not in sys.path]
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts])
            return
