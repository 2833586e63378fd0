"""Compiles a GPU kernel with the NVRTC that every CUDA build of torch carries. It needs no GPU.

The package cuda-bindings wraps NVRTC too, but only some of those builds depend on it.
"""

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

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


def _target(architecture: int) -> str:
    nvrtc, count = _library(), c_int()
    nvrtc.nvrtcGetNumSupportedArchs(byref(count))
    nvrtc.nvrtcGetSupportedArchs(known := (c_int * count.value)())
    return nearest_target(architecture, list(known))


def nearest_target(architecture: int, known: list[int]) -> str:
    """A card that NVRTC does not know gets code for the first card of a generation.

    Later ones may be embedded chips, such as sm_87 and sm_101, whose code no other card loads. The
    driver compiles PTX for a generation that is newer than NVRTC.
    """
    firsts = [x for x in known if x <= architecture and x % 10 == 0]
    nearest = architecture if architecture in known else max(firsts, default=architecture)
    return f"{'sm' if nearest // 10 == architecture // 10 else 'compute'}_{nearest}"


def build(source: str, kernel: str, architecture: int) -> tuple[bytes, bytes]:
    """The binary, and the kernel's symbol."""
    nvrtc, program = _library(), c_void_p()

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    target, symbol = _target(architecture), c_char_p()
    options = [*OPTIONS, f"--gpu-architecture={target}", f"-I{get_include()}"]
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
        nvrtc.nvrtcGetLoweredName(program, kernel.encode(), byref(symbol))
        return fetch("CUBIN" if target.startswith("sm") else "PTX"), symbol.value or b""
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
