"""Ships the operator as a wheel: pip install --no-build-isolation examples/extension

`import torch, distance` then registers torch.ops.example.distance.
"""

import torch
from setuptools import setup
from torch.utils import cpp_extension

import add2

gpu = torch.version.cuda is not None
# The engine's headers count on the last two.
flags = ["-O3", "-fno-math-errno", "-ffp-contract=off", "-fno-strict-aliasing"]

extension = (cpp_extension.CUDAExtension if gpu else cpp_extension.CppExtension)(
    "distance",
    ["module.cpp", "distance.cpp", *(["distance_kernel.cu"] if gpu else [])],
    include_dirs=[add2.get_include()],
    define_macros=[("ADD2_WITH_CUDA", None)] if gpu else [],
    extra_compile_args={"cxx": flags, "nvcc": []},
)

setup(
    name="distance", ext_modules=[extension], cmdclass={"build_ext": cpp_extension.BuildExtension}
)
