"""Compiles a GPU kernel with the NVRTC that every CUDA build of torch carries. It needs no GPU."""

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p

import torch

from .._paths import get_include
from .messages import first_errors

OPTIONS = ("-std=c++17", "--device-as-default-execution-space", "--disable-warnings")


@functools.cache
def _library() -> ctypes.CDLL:
    major = (torch.version.cuda or "").split(".")[0]
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    try:
        library = ctypes.CDLL(name)  # `import torch` has loaded it, or set the path to it.
    except OSError as error:
        raise RuntimeError(f"found no NVRTC, which comes with a CUDA torch: {error}") from None
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def build(source: str, kernel: str, architecture: int) -> bytes:
    nvrtc, program = _library(), c_void_p()

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    options = [*OPTIONS, f"--gpu-architecture=sm_{architecture}", f"-I{get_include()}"]
    encoded = (c_char_p * len(options))(*(option.encode() for option in options))
    try:
        status = (
            nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None)
            or nvrtc.nvrtcAddNameExpression(program, kernel.encode())
            or nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        )
        if status:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(first_errors(log) or nvrtc.nvrtcGetErrorString(status).decode())
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
