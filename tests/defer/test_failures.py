"""add2.fuse when a result escapes, a step fails, or a kernel is wrong: nothing crashes or lies."""

import functools
import threading
import warnings
from contextlib import contextmanager

import pytest
import torch

import add2
from add2 import _runtime
from outsiders import in_a_thread
from support import as_eager, assert_same, kernels_run, recording_everything, run_python, vectors

pytestmark = pytest.mark.filterwarnings("error:add2")


def by_assigning_data(x):
    holder = torch.empty_like(x)
    holder.data = x
    return holder


def by_swapping(x):
    torch.utils.swap_tensors(holder := torch.empty_like(x), x * 1)
    return holder


def without_the_profilers_hook(x):
    torch.autograd._enable_record_function(False)
    try:
        with torch._C.DisableTorchFunction():
            return x.flip(0)
    finally:
        torch.autograd._enable_record_function(True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "use",
    [
        lambda x: in_a_thread(lambda: x[1:].sum()),
        lambda x: in_a_thread(lambda view=x[::2]: add2.fuse(lambda: view * view + 1)()),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
        lambda x: torch.func.grad(lambda y: (y * y).sum())(x),
        lambda x: torch.jit._trace.trace(lambda y: y * y + 1, x)(x),
        lambda x: torch.nn.Parameter(x).detach(),
        lambda x: x.view(torch.int32) + 1,
        lambda x: x.to_sparse().to_dense() * 2,
        by_assigning_data,
        by_swapping,
        without_the_profilers_hook,
    ],
)
def test_a_result_may_be_read_in_any_way(use, device):
    with recording_everything(inexact=False):  # So the kernel is new, too.
        as_eager(lambda fuse: fuse(lambda a, b: use(a * b + a))(*vectors(device, 2)))


def test_two_threads_share_a_cache(device):
    base, x = vectors(device, 2)
    table, filled, done = functools.cache(lambda: base * base), threading.Event(), threading.Event()

    def fill_and_wait():
        table()
        filled.set()
        done.wait(60)

    (first := threading.Thread(target=add2.fuse(fill_and_wait))).start()
    filled.wait()
    result = add2.fuse(lambda: x * table())()
    done.set()
    first.join()
    assert_same(result, x * (base * base))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_are_forked_inside():
    def batches():
        rows = [torch.ones(4) * 2 + i for i in range(4)]
        return list(torch.utils.data.DataLoader(rows, 2, num_workers=1, timeout=60))

    as_eager(lambda fuse: fuse(batches)())


@pytest.mark.parametrize("under_a_function", [False, True])
def test_an_interrupt_arrives_and_loses_nothing(under_a_function, device, monkeypatch):
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.flip(0))

    def interrupt(*_):
        raise KeyboardInterrupt

    def function():
        w.add_(a).add_(a)
        kept.append(a * b + a)
        return Copy.apply(kept[0]) if under_a_function else None

    (a, b), w, kept = vectors(device, 2), torch.zeros(64, device=device), []
    monkeypatch.setattr(_runtime, "start", interrupt)
    with recording_everything(inexact=False), pytest.raises(KeyboardInterrupt):
        add2.fuse(function)()
    assert_same(w, a + a)
    assert_same(kept[0], a * b + a)


def test_running_out_of_memory_loses_no_earlier_write(device):
    def function():
        w.add_(a).add_(a)
        kept.append(w[0].expand_as(vast) * vast + 1)

    (a,), w, kept = vectors(device, 1), torch.zeros(64, device=device), []
    vast = torch.ones(1, device=device).expand(1 << 50)
    with pytest.raises(RuntimeError, match="memory"):
        add2.fuse(function)()
    assert_same(w, a + a)
    with pytest.raises(RuntimeError, match="memory"):
        kept[0][0].item()


def test_running_out_of_memory_fails_no_later_call(device):
    (a,), kept = vectors(device, 1), []
    vast = torch.ones(1, device=device).expand(1 << 50)
    with pytest.raises(RuntimeError, match="memory"):
        add2.fuse(lambda: kept.extend([vast * 2 + 1, a * 2 + 1, a * 3 + 1]))()
    assert_same(add2.fuse(lambda: a * a + 1)(), a * a + 1)
    assert_same(kept[1], a * 2 + 1)
    expected = a * 3 + 1
    a.zero_()
    assert_same(kept[2], expected)


def thirds_in_float64(x):
    torch.set_default_dtype(torch.float64)
    try:
        return x.long() / 3 * 0.1, x.long() * 0.1
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "function", [lambda x: (x * 2 + x, torch.nn.ReLU(1)(x), x), thirds_in_float64]
)
def test_state_that_changes_during_the_call(function, device):
    as_eager(lambda fuse: fuse(function)(vectors(device, 1)[0] * 9))


@pytest.mark.cuda
def test_a_pinned_result():
    assert add2.fuse(lambda x: torch.zeros_like(x * 2, pin_memory=True))(torch.ones(3)).is_pinned()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_nan_that_is_filled_in_has_torchs_payload(dtype):
    def function(s):
        return (s * 0.125).masked_fill(s > 0, torch.nan)

    s, fused = vectors("cuda", 1)[0].to(dtype), add2.fuse(function)
    assert kernels_run(lambda: fused(s)) == 1
    assert_same(fused(s), function(s))


@pytest.mark.cuda
def test_a_clamp_by_tensors_has_torchs_zero():
    def function(x):
        return (-x).clamp(x, x + 1)

    x, fused = torch.zeros(9, device="cuda"), add2.fuse(function)
    assert kernels_run(lambda: fused(x)) == 1
    assert_same(fused(x), function(x))


@pytest.mark.cuda
def test_cuda_graphs_inside():
    def program(fuse):
        x, a, b = vectors("cuda", 3)

        def function():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = a * b + b
            a.copy_(x * 2)
            graph.replay()
            return captured + 1

        return fuse(function)()

    as_eager(program)


@pytest.mark.cuda
def test_streams_inside():
    def function(a, b):
        torch.cuda._sleep(10_000_000)
        first = a * b + a
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            second = first * b + first
        torch.cuda.current_stream().wait_stream(side)
        return second * a + first

    as_eager(lambda fuse: fuse(function)(*vectors("cuda", 2)))


@pytest.mark.cuda
def test_a_triton_kernel_inside():
    triton_add = pytest.importorskip("triton_add")

    def function(a, b):
        before = a * b + a
        triton_add._kernel[(1,)](a, before * 2 + 1, b, 64, 64)
        return before, a * b + a

    as_eager(lambda fuse: fuse(function)(*vectors("cuda", 2)))


@pytest.mark.cuda
def test_the_first_use_makes_no_wait_that_can_be_heard_and_copies_nothing():
    w, g = vectors("cuda", 2, size=1 << 26)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with recording_everything(inexact=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug")
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert kernels_run(add2.fuse(lambda: w.mul_(0.5).add_(g))) == 1
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 1 << 20


@contextmanager
def compiling(monkeypatch, change):
    """Each new kernel's source passes through `change`. Gives the warnings."""
    for name in ("for_cpu", "for_cuda"):
        real = getattr(_runtime, name)
        monkeypatch.setattr(
            _runtime, name, lambda text, *rest, real=real: real(change(text), *rest)
        )
    with recording_everything(inexact=False), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        yield heard


def one_bit_off_on_one_value_in_a_hundred(source):
    """Of ordinary values alone: those from 2 to 8, and of them one in twenty."""
    return source.replace(
        "return outputs(",
        "const auto outputs = [](float y) { const auto bits = bit_cast<uint32_t>(y); "
        "return bit_cast<float>(bits ^ (y * y > 4 && y * y < 64 && bits / 2 % 20 == 7)); };"
        "return outputs(",
    )


def full_disk(source):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (one_bit_off_on_one_value_in_a_hundred, "a kernel for mul, add differs from torch"),
        (lambda source: source.replace("Mul", "Nonsense"), "Nonsense"),
        (full_disk, "No space left"),
    ],
)
def test_a_bad_kernel_steps_aside_with_one_warning(change, complaint, device, monkeypatch):
    fused, zeros = add2.fuse(lambda x: x * x + x), torch.zeros(9, device=device)
    with compiling(monkeypatch, change) as heard:
        fused(zeros)  # On these it would agree.
        (x,) = vectors(device, 1, size=9999)
        assert kernels_run(lambda: assert_same(fused(x), x * x + x)) == 0
        assert "could not be compiled, or differed" in fused.explain(x)
    assert [complaint in str(x.message) for x in heard if "add2" in str(x.message)] == [True]


def test_without_a_compiler_the_function_simply_runs(tmp_path):
    code = "import add2, torch; x = torch.ones(2); print(add2.fuse(lambda x: x.add_(1) * 3)(x), x)"
    said = run_python(code, CXX="none", ADD2_CACHE_DIR=tmp_path)
    assert said == "tensor([6., 6.]) tensor([2., 2.])\n"


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.bool() - x,
        lambda x: x.long().add_(x),
        lambda x: x.half().clamp(0, 1e9),
        lambda x: x.addcdiv(x.int(), x.int()),
        lambda x: torch.rsqrt(x, out=x.int()),
    ],
)
def test_a_wrong_call_is_torchs_own_error_at_its_own_line(wrong, device):
    def outcome(x):
        try:
            return wrong(x).tolist()
        except RuntimeError as error:
            return str(error)

    x = torch.ones(3, device=device)
    assert add2.fuse(outcome)(x) == outcome(x)
