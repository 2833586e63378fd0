"""Finds the environment that add2 is being installed into, which build isolation hides."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_DESCRIBE = """
import importlib.util, json, sys, sysconfig
has_torch = importlib.util.find_spec("torch") is not None
print(json.dumps([sys.implementation.cache_tag, has_torch, sys.path[1:], sysconfig.get_path("scripts")]))
"""
_PYTHON = Path("Scripts", "python.exe") if sys.platform == "win32" else Path("bin", "python")


def _named_by_frontend() -> Iterator[Path]:
    """Linux only: what `uv pip install --python X` or `X -m build` was started with."""
    frontend = Path("/proc", str(os.getppid()))
    with suppress(OSError):
        words = os.fsdecode((frontend / "cmdline").read_bytes()).replace("=", "\0").split("\0")
        variables = os.fsdecode((frontend / "environ").read_bytes()).split("\0")
        named = [value for flag, value in zip(words, words[1:], strict=False) if flag in ("--python", "-p")]
        named += [entry.partition("=")[2] for entry in variables if entry.startswith(("UV_PYTHON=", "VIRTUAL_ENV="))]
        if Path(words[0]).name.startswith("python"):
            named.insert(0, words[0])
        for name in [*named, ".venv"]:
            path = (frontend / "cwd").resolve() / name
            yield path / _PYTHON if path.is_dir() else path


def _interpreters() -> Iterator[Path]:
    if chosen := os.environ.get("ADD2_PYTHON"):
        if not Path(chosen).is_file():
            raise FileNotFoundError(f"ADD2_PYTHON names no interpreter: {chosen}")
        yield Path(chosen)
        return
    yield Path(sys.executable)
    if "PIP_BUILD_TRACKER" in os.environ and "pip-build-env" not in sys.prefix:
        return  # pip runs the build on the target's own interpreter.
    yield from _named_by_frontend()
    # uv and `python -m build` put their throw-away environment in front of the active one.
    yield from (Path(folder, _PYTHON.name) for folder in os.get_exec_path())


def borrow_packages() -> None:
    """Makes importable the packages of the first environment that has torch, or else this one's."""
    # pip hides them with these two variables.
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE")
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    found: tuple[list[str], str] | None = None
    for python in filter(Path.is_file, _interpreters()):
        done = subprocess.run([python, "-c", _DESCRIBE], env=variables, capture_output=True, check=False)
        if done.returncode != 0:
            continue
        tag, has_torch, paths, scripts = json.loads(done.stdout.splitlines()[-1])
        if tag == sys.implementation.cache_tag and (has_torch or not found):
            found = paths, scripts
            if has_torch:
                break
    if found:
        sys.path += [path for path in found[0] if path not in sys.path]
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), found[1]])
