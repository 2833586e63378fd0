"""Builds add2._C. What to compile, and how, is in add2/_build/recipe.py."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import setup
from setuptools.command.build_py import build_py

# `import add2` would look for the binary that is about to be built.
sys.path.append(str(Path(__file__).parent / "add2"))


class BuildPyWithSources(build_py):  # type: ignore[misc]
    """Ships the C++ too: add2.jit, add2.elementwise and get_include() need it."""

    def run(self) -> None:
        super().run()
        sources = Path(self.build_lib, "add2", "_sources")
        shutil.rmtree(sources, ignore_errors=True)
        for folder in ("include", "kernel"):
            shutil.copytree(folder, sources / folder)


def binary_options() -> dict[str, Any]:
    import torch
    from _build import recipe
    from torch.utils import cpp_extension

    build_base = Path("build", f"torch-{torch.__version__}")
    build = recipe.prepare(Path(), build_base)
    print(f"add2: building {build.summary} for torch {torch.__version__} in {torch.__path__[0]}")

    class BuildAndRecord(cpp_extension.BuildExtension):
        def run(self) -> None:
            super().run()
            binary = Path(self.get_ext_fullpath("add2._C"))
            binary.with_name("_built_with.json").write_text(json.dumps(build.record))

    extension = cpp_extension.CUDAExtension if build.with_cuda else cpp_extension.CppExtension
    return {
        "ext_modules": [
            extension(
                "add2._C",
                build.sources("kernel/add2.cpp", "kernel/add2_kernel.cu"),
                include_dirs=[build.include_dir],
                extra_compile_args={"cxx": build.cxx_flags, "nvcc": build.nvcc_flags},
                extra_link_args=build.link_flags,
            )
        ],
        "cmdclass": {"build_ext": BuildAndRecord, "build_py": BuildPyWithSources},
        "options": {
            "build": {"build_base": str(build_base)},
            "build_ext": {"force": True},  # ninja knows what is out of date; setuptools does not.
            "bdist_wheel": {"build_number": build.tag},
        },
    }


setup(**({} if "sdist" in sys.argv else binary_options()))
