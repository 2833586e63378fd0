"""Operands, comparisons and child processes."""

import enum
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import torch

import add2

ROOT = Path(__file__).resolve().parent.parent

# For code without torch's headers. Forced inlining is two thirds of the time that it compiles for.
WITHOUT_INLINING = "-Dalways_inline= -Dflatten="

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [*INTEGERS, *FLOATS, torch.complex64, torch.complex128]


def reduces(name):
    """Under enable(), torch runs the first calls of such an operator while its kernels are made."""
    return name.endswith(("_norm", "softmax"))


def label(value):
    return str(value).removeprefix("torch.")


def random(shape, dtype=torch.float32, device="cpu", special=False):
    """With `special`, some floats are infinite, NaN, negative zero, subnormal or the largest."""
    if dtype.is_complex:
        return torch.view_as_complex(random((*shape, 2), dtype.to_real(), device, special))
    if dtype == torch.bool:
        return torch.rand(shape, device=device) < 0.5
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.randint(limits.min, limits.max, shape, dtype=dtype, device=device)
    values = torch.randn(shape, dtype=dtype, device=device)
    if special and values.numel() > 20:
        limits = torch.finfo(dtype)
        odd = [torch.inf, -torch.inf, torch.nan, 0.0, -0.0, limits.tiny / 4, limits.max, limits.min]
        count = values.numel() // 10
        where, which = (
            torch.randperm(values.numel(), device=device)[:count],
            torch.randint(len(odd), (count,), device=device),
        )
        values.view(-1)[where] = torch.tensor(odd, dtype=dtype, device=device)[which]
    return values


def same_bits(actual, expected):
    """On the CPU any NaN equals any other: torch's own loops differ in which one they keep."""
    if any(
        getattr(actual, name) != getattr(expected, name) for name in ("dtype", "shape", "device")
    ):
        return False
    if actual.is_complex():
        return same_bits(torch.view_as_real(actual), torch.view_as_real(expected))
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    equal = actual.view(bits) == expected.view(bits)
    if actual.is_cpu:
        equal |= actual.isnan() & expected.isnan()
    return bool(equal.all())


def assert_same(actual, expected):
    assert same_bits(actual, expected), f"{actual}\nis not\n{expected}"
    assert actual.stride() == expected.stride()


class Coverage(enum.IntEnum):
    """How much enable() takes. See kernel/mode.h."""

    GAINS = 0
    EXACT = 1
    EVERYTHING = 2


@contextmanager
def taking(device, coverage=Coverage.EXACT, checked=False, **options):
    """enable(), with its thresholds lowered and its counts reset."""
    add2._C.enable_rig(coverage, coverage == Coverage.EVERYTHING and not checked)
    add2.stats(reset=True)
    try:
        with add2.enabled(device, **options):
            yield
    finally:
        add2._C.enable_rig(Coverage.GAINS, False)


@contextmanager
def recording_everything(inexact=True):
    """fuse with no kernel known. On the CPU it also records what only a GPU has the bits for."""
    add2.fuse(lambda: None)()
    add2._C.fuse_rig(inexact)
    try:
        yield
    finally:
        add2._C.fuse_rig(False)


def operators_run(work):
    """The names of the torch and add2 operators that the profiler sees."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return [event.name for event in profile.events() if "::" in event.name]


def gpu_kernels(work):
    """The names of the kernels that ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return [event.name for event in profile.events()]


def warm_up(work):
    """Calls `work` until a call needs no new kernel. Returns the results of all the calls."""
    results, before = [], None
    while before != (before := add2._C.fuse_compilations()):
        results.append(work())
    return results


def kernels_run(work):
    """How often fuse launches its own kernels, once they have been compiled."""
    warm_up(work)
    return operators_run(work).count("add2::fuse")


def as_eager(program):
    """`program(fuse)` gives the same with add2.fuse as with no decorator, cold and warm."""
    for _ in range(2):
        results = []
        for fuse in (add2.fuse, lambda function: function):
            torch.manual_seed(0)
            results.append(program(fuse))
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def vectors(device, count, grad=False, size=64):
    return [torch.randn(size, device=device, requires_grad=grad) for _ in range(count)]


def run(*command, cwd=ROOT, timeout=900, **variables):
    """The standard output of a command that must succeed."""
    environment = {
        name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None
    }
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def quick_compiler(folder):
    """A CXX that hardly optimises, which is quicker than not at all. As ccache, it is a command."""
    (folder / "quick").write_text('"$@" -Og\n')
    return f"sh {folder / 'quick'} {os.environ.get('CXX', 'c++')}"


def run_python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)
