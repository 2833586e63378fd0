"""What Python runs first in the process that `python -m add2 run` starts. See add2/_run.py.

It covers its tracks, and turns add2 on as soon as the program has imported torch.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_request = json.loads(os.environ.pop("ADD2_RUN"))
os.environ.pop("PYTHONPATH")
os.environ.update({} if _request["path"] is None else {"PYTHONPATH": _request["path"]})
sys.path.remove(str(Path(__file__).parent))


def _switch_on() -> None:
    if "add2" not in sys.modules:  # The program's own path need not lead to it.
        sys.path.append(str(Path(_request["package"]).parent))
        importlib.import_module("add2")
        sys.path.pop()
    importlib.import_module("add2._run").switch_on(**_request["options"])


class _AfterImport:
    """Waits for whichever of torch and add2 is imported first, and so finishes last."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in ("torch", "add2") or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # A program may only be asking whether it is there.
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_switch_on(module: ModuleType) -> None:
            del spec.loader.exec_module
            sys.meta_path.remove(self)
            execute(module)
            _switch_on()

        spec.loader.exec_module = execute_and_switch_on
        return spec


sys.meta_path.insert(0, _AfterImport())

# The file of this name that ours has hidden, if there is one.
if (_hidden := importlib.machinery.PathFinder.find_spec(__name__)) and _hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])
