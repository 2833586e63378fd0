"""Streams, graphs, devices and launches."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import add2
from add2._build import toolkit
from support import ROOT, assert_same, gpu_kernels, label, random, run, run_python, same_bits
from tables import LAYOUTS, each_operator, operands_for

pytestmark = pytest.mark.cuda


@each_operator
@pytest.mark.parametrize("layout", ["dense", "small", "row", "transposed"])
def test_graph_capture(op, layout):
    operands = operands_for(op, layout, torch.float32, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op.function(*operands)
    operands[0].fill_(5)
    graph.replay()
    op.check(result, operands)


@each_operator
def test_the_current_stream_is_used(op):
    operands = op.samples("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        operands[0].fill_(5)
        op.check(op.function(*operands), operands)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_operator
def test_another_device(op):
    operands = op.samples("cuda:1")
    op.check(op.function(*operands), operands)
    assert torch.cuda.current_device() == 0


def test_mixed_devices():
    a = torch.ones(3, device="cuda")
    with pytest.raises(
        RuntimeError, match=r"same device.*`input` is on cuda:0 and `other` is on cpu"
    ):
        add2.add(a, torch.ones(3))
    with pytest.raises(RuntimeError, match="`out` is on cpu"):
        add2.add(a, a, out=torch.ones(3))
    scalar = torch.tensor(2.0, requires_grad=True)
    add2.add(scalar, a).sum().backward()
    assert scalar.grad == 3


def test_a_call_allocates_its_output_and_nothing_else():
    for layout, make in LAYOUTS.items():
        a = make(lambda *shape: random(shape, torch.float16, "cuda"))[0]
        b = make(lambda *shape: random(shape, torch.int16, "cuda"))[1]
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        result = add2.add(a, b)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == (
            result.numel() > 0
        ), layout


def bfloats(*shape):
    return random(shape, torch.bfloat16, "cuda")


def assert_added_by(route, a, b):
    assert any(f"cuda::{route}<" in name for name in gpu_kernels(lambda: add2.add(a, b)))
    assert_same(add2.add(a, b), a + b)


@pytest.mark.parametrize(
    ("layout", "route"),
    [
        ("dense", "Flat"),
        ("offset", "Offset"),
        *((name, "Strided") for name in ("row", "7x7 bias", "odd column", "odd row")),
        *((name, "Tiled") for name in ("transposed", "odd transposed", "reversed")),
        ("large odd transposed", "Skewed"),
        *((name, "Narrow") for name in ("channels last", "RGB")),
        *((name, "Scattered") for name in ("small", "large step 2", "step 5", "rank 12")),
    ],
)
def test_the_layouts_reach_every_route(layout, route):
    assert_added_by(route, *LAYOUTS[layout](bfloats))


def test_packs_are_put_together_only_where_that_repays():
    def stepped(n, dtype):
        return random((n,), dtype, "cuda"), random((2 * n,), dtype, "cuda")[::2]

    def shifted(rows):
        return bfloats(rows, 2049)[:, :2048]

    def across(blocks):
        a = bfloats(blocks, 64, 8, 3).permute(1, 3, 0, 2)
        return a, bfloats(*a.shape)

    for gathers, scatters in [
        (stepped(2**25 + 9, torch.bfloat16), stepped(2**25, torch.bfloat16)),
        (stepped(2**22 + 9, torch.float32), stepped(2**22, torch.float32)),
        ((shifted(800), bfloats(800, 2048)), (shifted(800), shifted(800))),
        ((bfloats(2**21, 3), bfloats(2**21, 1)), across(2**15)),
    ]:
        assert_added_by("Strided", *gathers)
        assert_added_by("Scattered", *scatters)


@pytest.mark.parametrize(
    "shape", [(2048, 4096), (3, 1301, 1207), (40_000, 111), (111, 40_000), (5, 900_001)]
)
def test_large_transposes_of_rare_dtypes(shape):
    a = random(shape, torch.float16, "cuda")
    b = random(a.mT.shape, torch.int16, "cuda").mT
    assert_same(add2.add(a, b), a + b)
    assert_same(add2.add(b, a), b + a)


def test_offsets_past_32_bits_in_tiles():
    a = torch.ones(2**16, 2**15 + 64, dtype=torch.int8, device="cuda")
    b = torch.randint(100, a.T.shape, dtype=torch.int8, device="cuda").T
    assert torch.equal(add2.add_(a, b).sub_(1), b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=label)
def test_64_bit_nans_keep_torchs_payloads(layout, dtype):
    def nans(*shape):
        bits = random((*shape, dtype.itemsize // 8), torch.int64, "cuda") | 0x7FF0000000000001
        return bits.view(dtype)[..., 0]

    a, b = LAYOUTS[layout](nans)
    scalar = nans().cpu()
    for pair in ((a, b), (b, scalar), (scalar, b), (a, b.real.float())):
        assert_same(add2.add(*pair), torch.add(*pair))


def test_the_cpu_back_end_rounds_as_cuda_does():
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
        a, b = random((1000,), dtype), random((1000,), dtype)
        assert_same(add2.add(a, b, alpha=0.3), torch.add(a.cuda(), b.cuda(), alpha=0.3).cpu())
        assert_same(add2.add(1.001, b, alpha=0.3), torch.add(1.001, b.cuda(), alpha=0.3).cpu())


def test_dependent_launch_waits_before_reading_and_writing(tmp_path):
    library = tmp_path / "producer.so"
    nvcc = toolkit.find(torch.version.cuda).nvcc
    run(
        nvcc,
        "-arch=native",
        "-shared",
        "-Xcompiler=-fPIC",
        ROOT / "tests/native/early_producer.cu",
        "-o",
        library,
    )
    launch = ctypes.CDLL(str(library)).launch_fill_late

    def fill_late(x, value):
        whole = x.untyped_storage()
        launch(ctypes.c_void_p(whole.data_ptr()), whole.nbytes() // 4, ctypes.c_float(value))

    for layout in (
        "dense",
        "large dense",
        "small",
        "row",
        "offset",
        "transposed",
        "odd transposed",
        "RGB",
    ):
        a, b = LAYOUTS[layout](lambda *shape: torch.ones(shape, device="cuda"))
        out = add2.add(a, b)
        fill_late(b, 5)
        assert (add2.add(a, b) == 6).all()
        fill_late(out, -1)
        assert (add2.add(a, b, out=out) == 6).all()


def test_launch_add2_on_raw_pointers():
    launch = ctypes.CDLL(add2._C.__file__)._Z11launch_add2PfPKfS1_lP11CUstream_st
    c, a, b = (torch.randn(1002, device="cuda") for _ in range(3))
    expected = torch.cat([a[1:-1] + b[2:], c[-2:]])
    launch(*(ctypes.c_void_p(x.data_ptr()) for x in (c, a[1:], b[2:])), ctypes.c_int64(1000), None)
    assert_same(c, expected)


@pytest.mark.parametrize("layout", ["dense", "offset", "row", "transposed", "RGB", "small"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=label)
def test_a_number_takes_any_route(layout, dtype):
    a, b = LAYOUTS[layout](lambda *shape: random(shape, dtype, "cuda"))
    number, out = 3 if dtype == torch.int8 else 1.001, torch.empty_like(a)
    b = b.expand_as(a)
    assert same_bits(add2.add(b, number, out=out), b + number)
    assert same_bits(add2.add(number, b, out=out), number + b)


FIRST_CALLS = """
    import threading, torch, add2
    x = torch.full((5,), 2.0, device="cuda")
    results, graph = [], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results.append(add2.elementwise("x + 11", inputs=["x"])(x))
    graph.replay()
    torch.empty(1, device="cuda")  # The thread then has no need to ask CUDA for memory.
    work = lambda: results.extend([add2.elementwise("x + 12", inputs=["x"])(x), add2.add(x, x)])
    for _ in range(2):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    with add2.enabled():
        results.append(x[:1].expand(2048, 1024).int() * x[:1].int())
    fused = add2.fuse(lambda x: x * x + 1)
    ours = add2.stats()["mul"].taken and "1 kernel." in fused.explain(x)
    results += [fused(x), torch.tensor(ours)]
    print(*(int(y.flatten()[-1]) for y in results))
"""


def test_first_calls_in_a_capture_a_new_thread_and_several_ranks_with_no_toolkit(tmp_path):
    hidden = {"ADD2_CACHE_DIR": tmp_path, "PATH": "", "CUDA_HOME": tmp_path, "CXX": "none"}
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda _: run_python(FIRST_CALLS, **hidden), range(3)))
    assert outputs == ["13 14 4 14 4 4 5 1\n"] * 3


def test_without_nvrtc_there_is_torchs_result_or_a_clear_error(tmp_path):
    code = """
        import sys, pytest, torch, add2, add2._runtime
        sys.platform = "win32"  # So that it looks for a library that is not here.
        x = torch.randn(2048, 1024, device="cuda")
        for low in (x, x.half(), x.bfloat16().T.contiguous().T):
            add2.add(low, x.long()), add2.gated_add(low, x[0], low), add2.sigmoid(low)
        assert add2._runtime.nvrtc._library.cache_info().misses == 0
        with pytest.warns(UserWarning, match="NVRTC"):
            assert torch.equal(add2.sigmoid(x.double()), x.double().sigmoid())
        with add2.enabled(), pytest.warns(UserWarning, match="NVRTC"):
            assert (x.int() * x[0].int()).sum() == (x.int().cpu() * x[0].int().cpu()).sum()
        with pytest.raises(RuntimeError, match="found no NVRTC"):
            add2.elementwise("x", inputs=["x"])(x)
        print("done")
    """
    assert run_python(code, ADD2_CACHE_DIR=tmp_path) == "done\n"
