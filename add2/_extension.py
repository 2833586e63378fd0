"""Loads the compiled module, unless torch has changed under it."""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch

_NAME = f"{__package__}._C"
_CURES = (
    "Run `pip install --force-reinstall --no-deps --no-cache-dir .` in add2's source directory "
    "(with uv, `uv pip install --reinstall-package add2 --no-cache` and the same source), "
    "or call add2.jit.load() to compile it now."
)


class Unavailable(ModuleType):
    """Stands in for the binary, so that `import add2` and with it add2.jit still work."""

    def __init__(self, reason: str) -> None:
        super().__init__(_NAME)
        self._reason = reason

    def adopt(self, binary: ModuleType) -> None:
        vars(self).update({name: x for name, x in vars(binary).items() if not name.startswith("_")})

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ImportError(f"{self._reason} {_CURES}")


def _describe(version: str, cuda: str | None) -> str:
    return f"torch {version} ({f'CUDA {cuda}' if cuda else 'no CUDA'})"


def built_with(binary: Path) -> dict[str, Any]:
    """The record that add2/_build/recipe.py has made of a binary."""
    return json.loads(binary.with_name("_built_with.json").read_text())


def _mismatch(binary: Path) -> str | None:
    """A binary for another torch may import cleanly and then misbehave, so this is asked first."""
    built = built_with(binary)
    version, cuda = str(torch.__version__), torch.version.cuda
    same_release = built["torch"].split(".")[:2] == version.split(".")[:2]
    same_cuda = not built["cuda"] or built["cuda"].split(".")[0] == (cuda or "").split(".")[0]
    if same_release and same_cuda:
        return None
    return (
        f"add2 was built for {_describe(built['torch'], built['cuda'])}, "
        f"but {_describe(version, cuda)} is installed."
    )


def _load() -> ModuleType:
    if _NAME in sys.modules:  # Put there by add2.jit.
        return sys.modules[_NAME]
    spec = importlib.util.find_spec(_NAME)
    if spec is None or spec.origin is None:
        return Unavailable("add2's extension has not been built.")
    try:
        mismatch = _mismatch(Path(spec.origin))
        return Unavailable(mismatch) if mismatch else importlib.import_module(_NAME)
    except (ImportError, OSError) as error:
        return Unavailable(
            f"add2's extension does not load with torch {torch.__version__}: {error}."
        )


if TYPE_CHECKING:
    from . import _C as C
else:
    C = _load()

if not isinstance(C, Unavailable):
    C.set_compilers(lambda: importlib.import_module("._runtime", __package__))

ops = getattr(torch.ops, vars(C).get("namespace", "add2"))

__all__ = ["C", "Unavailable", "built_with", "ops"]
