"""From the sdist to an installed package, and from there to a JIT build."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import add2
from support import ROOT, quick_compiler, run, run_python

pytestmark = pytest.mark.build

# Without a GPU to choose by, a CUDA torch would compile for every architecture.
ARCHITECTURE = {} if torch.cuda.is_available() else {"TORCH_CUDA_ARCH_LIST": "9.0"}

# The JIT build below compiles what was shipped. So installing only looks for each file's headers,
# and takes the binary that is being tested.
PREPROCESSOR = """
import shutil, subprocess, sys
binary, *command = sys.argv[1:]
if "-shared" in command:
    shutil.copy(binary, command[command.index("-o") + 1])
else:
    sys.exit(subprocess.call(["-E" if word == "-c" else word for word in command]))
"""


class Installation:
    def __init__(self, folder):
        self.folder, self.site = folder, folder / "site"
        self.variables = {"PYTHONPATH": self.site, "CXX": quick_compiler(folder), **ARCHITECTURE}

    def python(self, code):
        return run_python(code, cwd=self.folder, **self.variables)

    @contextmanager
    def built_for_another_torch(self):
        record = self.site / "add2" / "_built_with.json"
        true = record.read_text()
        record.write_text(json.dumps({"torch": "2.1.0+cu118", "cuda": "11.8"}))
        try:
            yield
        finally:
            record.write_text(true)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Built from the sdist, with build isolation and without a package index."""
    folder = tmp_path_factory.mktemp("install")
    source = folder / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    make_sdist = f"from _build import backend; backend.build_sdist({str(folder)!r})"
    run_python(f"import sys; sys.path.append('add2'); {make_sdist}", cwd=source)
    shutil.rmtree(source)
    installation = Installation(folder)
    options = ["--no-index", "--no-deps", "--no-cache-dir", "--target", installation.site]
    sdist = next(folder.glob("*.tar.gz"))
    pip = [sys.executable, "-m", "pip", "install", *options, sdist]
    (folder / "preprocessor.py").write_text(PREPROCESSOR)
    compiler = [sys.executable, str(folder / "preprocessor.py"), add2._C.__file__]
    command = f"{shlex.join(compiler)} {os.environ.get('CXX', 'c++')}"
    run(*pip, cwd=folder, **installation.variables | {"CXX": command})
    return installation


def test_it_works_outside_the_checkout(installed):
    paths = installed.python("""
        import add2, pathlib, torch
        assert add2.add(torch.ones(3), 1).tolist() == [2, 2, 2]
        assert add2.elementwise("2 * x", inputs=("x",))(torch.ones(1)) == 2
        print(add2._C.__file__, pathlib.Path(add2.get_include(), "add2.h").resolve(strict=True))
    """)
    assert [path.startswith(str(installed.site)) for path in paths.split()] == [True, True]


def test_it_never_asks_for_another_torch(installed):
    metadata = next(installed.site.glob("add2-*/METADATA")).read_text()
    assert re.findall("Requires-Dist: (torch.*)", metadata) == ["torch>=2.11"]
    wheel = next(installed.site.glob("add2-*/WHEEL")).read_text()
    assert f"Build: 0torch{'.'.join(torch.__version__.split('.')[:2])}" in wheel


def test_a_changed_torch_is_explained(installed):
    with installed.built_for_another_torch():
        message = installed.python("""
            import add2, torch
            try:
                add2.add(torch.ones(3), 1)
            except ImportError as error:
                print(error)
        """)
    for part in ("2.1.0+cu118", torch.__version__, "pip install", "add2.jit.load()"):
        assert part in message


@pytest.mark.skipif(sys.platform == "win32", reason="kills a process group")
def test_jit_cures_a_changed_torch_after_a_killed_build_and_twice_at_once(installed):
    code = """
        import add2, torch
        x = torch.ones(3)
        module = add2.jit.load()
        print(module.add(x, x).tolist(), add2.add(x, x).tolist(), torch.ops.add2.add(x, x).tolist())
    """
    variables = {**os.environ, **{name: str(x) for name, x in installed.variables.items()}}
    cache = installed.folder / "cache"
    variables["ADD2_CACHE_DIR"] = installed.variables["ADD2_CACHE_DIR"] = str(cache)
    with installed.built_for_another_torch():
        command = [sys.executable, "-c", "import add2; add2.jit.load()"]
        with subprocess.Popen(
            command, cwd=installed.folder, env=variables, start_new_session=True
        ) as victim:
            while victim.poll() is None and not any(cache.glob("jit/*/build.ninja")):
                time.sleep(0.1)
            time.sleep(1)
            victim.kill()
            os.killpg(victim.pid, signal.SIGTERM)  # ninja then stops its compilers.
        assert victim.returncode == -signal.SIGKILL
        with ThreadPoolExecutor() as pool:
            outputs = list(pool.map(installed.python, [code, code]))
    assert [output.count("[2.0, 2.0, 2.0]") for output in outputs] == [3, 3]


def test_jit_beside_the_installed_binary(installed):
    output = installed.python("""
        import add2, torch
        module = add2.jit.load()
        assert module is add2.jit.load() and module._extension.C is not add2._C
        assert module.__all__ == add2.__all__
        x = torch.zeros(2, requires_grad=True)
        add2.add(module.sigmoid(x), module.add(x, x)).sum().backward()
        print(x.grad.tolist())
    """)
    assert output.strip() == "[2.25, 2.25]"
