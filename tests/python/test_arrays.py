"""NumPy, CuPy and Numba arrays, and streamed_add."""

import itertools
import sys
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import add2

DTYPES = [
    np.dtype(code)
    for code in ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
]

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


def sample(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    values = (rng.normal(size=shape) * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype)
    values.flat[::7] = np.inf
    return values


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(actual.imag, expected.imag)


def test_promotion_is_numpys():
    for first, second in itertools.product(DTYPES, DTYPES):
        a, b = sample((9, 40), first), sample(40, second, 1)
        assert_same(add2.add(a, b), a + b)
        assert_same(add2.add(b[1], a), b[1] + a)
    for dtype, number in itertools.product(DTYPES, [True, 3, 1.001, 1j]):
        assert_same(add2.add(sample(40, dtype), number), sample(40, dtype) + number)
    with pytest.raises(OverflowError):
        add2.add(sample(3, "i1"), 1000)


def test_alpha():
    a = np.arange(5, dtype=np.int32)
    for alpha in (2, -0.5, np.float32(4)):
        assert_same(add2.add(a, a, alpha=alpha), a + alpha * a)


def test_a_subclass_is_scaled_in_the_common_dtype():
    assert add2.add(np.ma.array([1000]), np.int8([100]), alpha=2).tolist() == [1200]


def test_numpys_own_scalars():
    a = sample(5, "f4")
    for scalar in (np.float64(3), np.array(3.0), np.int64(3)):
        assert_same(add2.add(a, scalar), a + scalar)


def test_arrays_stay_arrays_under_torch_compile():
    a = np.arange(4, dtype=np.int32)
    compiled = torch.compile(lambda a: add2.add(a, a, alpha=2), backend="eager", fullgraph=True)
    assert_same(compiled(a), 3 * a)


def test_a_dtype_that_the_interface_cannot_name():
    interface = {"typestr": "|V2", "shape": (1,), "data": (0, False)}
    array = SimpleNamespace(__cuda_array_interface__=interface, dtype="bfloat16")
    with pytest.raises(TypeError, match="`input` has dtype bfloat16"):
        add2.add(array, 1)


def test_a_cupy_array_is_asked_for_the_stream_of_its_own_device(monkeypatch):
    current = []

    class Array:
        @property
        @contextmanager
        def device(self):
            current.append(1)
            yield
            current.pop()

        @property
        def __cuda_array_interface__(self):
            return {
                "typestr": "<f4",
                "shape": (1,),
                "data": (16, False),
                "stream": 100 + len(current),
            }

    launches = []
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array))
    monkeypatch.setattr(add2._arrays.device, "launch", lambda *all: launches.append(all[-1]))
    add2.add(Array(), 1.0, out=Array())
    assert launches == [[101]]


@pytest.mark.cuda
def test_numbas_broadcast_arrays():
    vars(np).setdefault("row_stack", np.vstack)
    cuda = pytest.importorskip("numba.cuda")
    rows = np.broadcast_to(np.arange(4.0), (3, 4))
    assert_same(
        add2.add(cuda.to_device(rows), cuda.to_device(np.zeros((3, 4)))).copy_to_host(), rows + 0
    )


def unusual_arrays(folder):
    base = sample((300, 200), "f4")
    records = np.zeros(base.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = base
    base.tofile(folder / "array")
    return {
        "Fortran": np.asfortranarray(base),
        "reversed": base[::-1, ::-1],
        "stepped": sample((600, 600), "f4")[::2, ::3],
        "broadcast and read-only": np.broadcast_to(base[0], base.shape),
        "big-endian": base.astype(">f4"),
        "misaligned": records["value"],
        "memory-mapped": np.memmap(folder / "array", "f4", "r", shape=base.shape),
        "masked": np.ma.masked_less(base, 0),
        "0-dim": np.array(1.5, "f4"),
        "empty": base[:0, None],
    }


def test_any_array_that_a_user_holds(tmp_path):
    for a, b in itertools.product(unusual_arrays(tmp_path).values(), repeat=2):
        if a.ndim or b.ndim:
            actual, expected = add2.add(a, b), np.add(a, b)
            assert_same(actual, expected)
            assert actual.strides == expected.strides


def test_out_of_any_dtype_and_layout():
    for common, stored in itertools.product(DTYPES, [*DTYPES, np.dtype(">f8")]):
        a, b = sample((5, 40), common), sample(40, common, 1)
        actual, expected = np.zeros((2, 2, 40, 10), stored).swapaxes(2, 3)[:, :, ::-2]
        if np.can_cast(common, stored, "same_kind"):
            assert add2.add(a, b, out=actual) is actual
            assert_same(actual, np.add(a, b, out=expected))
        else:
            with pytest.raises(TypeError, match=stored.name if stored.isnative else ">f8"):
                add2.add(a, b, out=actual)


def test_out_may_overlap():
    actual, expected = np.arange(100_000), np.arange(100_000)
    add2.add(actual[:-1], actual[:0:-1], out=actual[1:])
    np.add(expected[:-1], expected[:0:-1], out=expected[1:])
    assert_same(actual, expected)


def test_ordinary_arrays_are_not_copied():
    a, b, out = np.ones((1000, 500), "i4").T, np.ones(1000, "i2")[::-1], np.empty((500, 1000))
    tracemalloc.start()
    add2.add(a, b, out=out)
    add2.add(out, b, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000 and (out == 3).all()


@pytest.mark.parametrize("dtype", ["O", "U3", "M8[s]", "m8[s]", "g", "i4,f4"])
def test_other_dtypes_are_named(dtype):
    a = np.zeros(3, dtype)
    with pytest.raises(TypeError) as error:
        add2.add(a, a)
    assert str(a.dtype) in str(error.value)


def test_bad_arguments():
    a = np.ones(3)
    with pytest.raises(ValueError, match="broadcast"):
        add2.add(a, np.ones(4))
    with pytest.raises(ValueError, match="`out` has shape"):
        add2.add(a, a, out=np.ones(1))
    with pytest.raises(ValueError, match="read-only"):
        add2.add(a, a, out=np.broadcast_to(a, 3))
    with pytest.raises(TypeError, match="`other` must be a NumPy array or a number"):
        add2.add(a, torch.ones(3))


@pytest.mark.cuda
def test_cupy():
    cupy = pytest.importorskip("cupy")
    for first, second in [("f4", "f4"), ("i4", "f4"), ("u2", "u2"), ("c8", "f8"), ("?", "i1")]:
        a, b = sample((800, 900), first), sample((900, 800), second, 1)
        result = add2.add(cupy.asarray(a)[::-1], cupy.asarray(b).T[:, ::-1])
        assert isinstance(result, cupy.ndarray)
        assert_same(result.get(), a[::-1] + b.T[:, ::-1])

    x = cupy.ones(10)
    assert add2.add(x, 2, out=x) is x and x.sum() == 30
    assert add2.add(x[:0], 1).shape == (0,)
    with pytest.raises(ValueError, match="overlaps"):
        add2.add(x[1:], 1, out=x[:-1])
    with pytest.raises(TypeError, match="GPU array"):
        add2.add(x, np.ones(10))


@pytest.mark.cuda
def test_arrays_are_ordered_with_their_streams():
    cupy = pytest.importorskip("cupy")
    vars(np).setdefault("row_stack", np.vstack)
    cuda = pytest.importorskip("numba.cuda")

    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    memory = torch.zeros(2, 1000, device="cuda")

    def set_late(stream, row, value):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            row.fill_(value)

    def as_numba(row, stream):
        interface = {**row.__cuda_array_interface__, "stream": stream.cuda_stream}
        return cuda.from_cuda_array_interface(interface, owner=row, sync=False)

    a, b = as_numba(memory[0], first), as_numba(memory[1], second)
    set_late(second, memory[1], 5)
    result = add2.add(a, b)
    assert type(result) is type(a) and (result.copy_to_host() == 5).all()

    x = cupy.from_dlpack(memory[0])
    with cupy.cuda.ExternalStream(first.cuda_stream):
        set_late(first, memory[0], 2)
        assert (add2.add(x, x).get() == 4).all()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("first", "second"), [("i4", "i4"), ("u8", "u8"), ("i2", "f4"), ("c8", "c8"), ("?", "?")]
)
def test_streamed_add(first, second):
    for shape in [(0,), (5,), (3000, 3001)]:
        a, b = sample(shape, first), sample(shape[-1], second, 1)
        assert_same(add2.streamed_add(a, b), a + b)
        out = np.empty(shape[::-1], "c16").T
        assert_same(add2.streamed_add(a, b, out=out), np.add(a, b, out=np.empty(shape, "c16")))


@pytest.mark.cuda
def test_streamed_add_bounds_its_gpu_memory():
    x = np.arange(100_000_000, dtype=np.int32)
    expected = 2 * x
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert np.array_equal(add2.streamed_add(x, x, out=x), expected)
    assert torch.cuda.max_memory_allocated() - before <= 100 << 20


def test_streamed_add_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a CUDA GPU"):
        add2.streamed_add(np.ones(3), np.ones(3))
    with pytest.raises(TypeError, match="`b` must be"):
        add2.streamed_add(np.ones(3), [1, 2, 3])
