"""Deferred work is never seen, or overtaken, by code that the recorder does not hear of."""

import gc
import os
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import add2
from outsiders import READERS, WRITERS, extension, in_a_thread
from support import (
    ROOT,
    as_eager,
    assert_same,
    kernels_run,
    operators_run,
    recording_everything,
    run_python,
    vectors,
    warm_up,
)

pytestmark = pytest.mark.filterwarnings("error:add2")

# A tensor from outside the call, one that is yet to be computed, and one that torch has computed.
ORIGINS = {"argument": lambda x: x, "deferred": lambda x: x * 3, "finished": lambda x: x.flip(0)}
each_origin = pytest.mark.parametrize("origin", ORIGINS.values(), ids=ORIGINS)
each_reader = pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
each_writer = pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)


# ---- Inside a call


@each_origin
@each_reader
@pytest.mark.parametrize("is_early", [False, True])
def test_a_reader_sees_every_write(reader, origin, is_early, device):
    def function(x):
        x = origin(x)
        read = reader(x) if is_early else None
        x.mul_(2).add_(1)
        x[::2].neg_()
        return (read or reader(x))(), x

    as_eager(lambda fuse: fuse(function)(*vectors(device, 1)))


@each_origin
@each_writer
@pytest.mark.parametrize("is_early", [False, True])
def test_a_writer_overtakes_no_read(writer, origin, is_early, device):
    def function(x):
        x = origin(x)
        write = writer(x) if is_early else None
        before = x * 2 + 1
        (write or writer(x))()
        return before, x * 2 + 1

    as_eager(lambda fuse: fuse(function)(*vectors(device, 1)))


@each_writer
@each_reader
def test_aliases_and_graphs_from_before_the_call(reader, writer, device):
    def program(fuse):
        (x,) = vectors(device, 1)
        read, write = reader(x), writer(x)
        return fuse(lambda: (x * 2 + 1, (write(), 0)[1], x.add_(1) * 2, read()))()

    as_eager(program)


@each_origin
@pytest.mark.parametrize("name", ["clone_then_write", "fill_then_read"])
def test_an_extension_keeps_an_address_across_its_own_operators(name, origin, device):
    function = getattr(extension(), name)
    as_eager(lambda fuse: fuse(lambda x: (function(y := origin(x)), y))(*vectors(device, 1)))


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x, y: x.mul_(2).add_(y), 1),  # Only torch's operators can run.
        (lambda x, y: (x * y).mul_(2).add_(y).view(-1), 1),
        (lambda x, y: x.flip(0).mul_(2).add_(y), 1),
        (lambda x, y: x.view(-1).mul_(2).add_(y), 0),  # Anything might read x between the two.
        (lambda x, y: x.view(-1).add_(y * y), 1),
    ],
)
def test_what_is_safe_is_still_fused(function, kernels, device):
    # On the CPU nobody waits for a kernel that an earlier test's optimizer has asked for.
    with recording_everything(inexact=False):
        as_eager(lambda fuse: fuse(function)(*vectors(device, 2)))
        assert kernels_run(lambda: add2.fuse(function)(*vectors(device, 2))) == kernels


def test_a_pure_function_indexes_with_a_list_of_a_tensor_that_it_has_written(device):
    def pick(x, i):
        i.add_(1)
        return x[:, [i, 0]]

    x, i = torch.arange(9.0, device=device)[None], torch.tensor(1, device=device)
    assert add2.fuse(pick)(x, i).tolist() == [[2, 0]]


def test_a_function_mode_may_read_between_the_writes_of_a_pure_function(device):
    class Reading(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.seen.append(extension().read(args[0]))
            return function(*args, **kwargs or {})

    def program(fuse):
        (x,), mode = vectors(device, 1), Reading()
        mode.seen = []
        with mode:
            fuse(lambda x: x.mul_(2).add_(1))(x)
        return mode.seen

    as_eager(program)


def test_a_native_backward_sees_the_engines_sum(device):
    class Native(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: extension().read(grad))

    def function(x, w):
        h = Native.apply(x)
        return h @ w + h @ w

    def program(fuse):
        x, w = vectors(device, 2, grad=True, size=(8, 8))
        return torch.autograd.grad(fuse(function)(x, w).sum(), x)

    as_eager(program)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("how", ["script", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_inside(how, device):
    def chain(x):
        return torch.relu(x * 2 + 1) * x

    compiled = torch.jit._script.script(chain) if how == "script" else torch.compile(chain)
    for _ in range(4):  # TorchScript fuses once it has seen a few calls.
        compiled(*vectors(device, 1))
    as_eager(lambda fuse: fuse(lambda x, y: compiled(x.add_(y)))(*vectors(device, 2)))


@pytest.mark.cuda
@pytest.mark.parametrize("is_captured_inside", [False, True])
def test_a_graph_with_dropout_draws_new_numbers(is_captured_inside):
    def program(fuse):
        def capture():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                return graph, F.dropout(x)

        x = torch.ones(999, device="cuda")
        graph, dropped = fuse(capture)() if is_captured_inside else capture()
        return [fuse(lambda: (graph.replay(), dropped + 1)[1])() for _ in range(3)]

    as_eager(program)


@pytest.mark.slow
def test_a_higher_order_operator_inside(device):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x * x + x,)) + 1

    as_eager(lambda fuse: fuse(function)(*vectors(device, 1)))


def restore_generator(x):
    state = torch.zeros_like(torch.get_rng_state())
    state.copy_(torch.Generator().manual_seed(5).get_state())
    torch.set_rng_state(state)
    return torch.rand(3)


def ctc(lengths):
    scores, targets = torch.randn(12, 2, 5).log_softmax(-1), torch.randint(1, 5, (2, 3))
    return F.ctc_loss(scores, targets, lengths.add_(2), torch.tensor([3, 3]))


@each_origin
@pytest.mark.parametrize(
    "use",
    [
        lambda n: n.add_(1).share_memory_(),
        lambda n: (n * 2, n.share_memory_().add_(1)),
        lambda n: (ForkingPickler.dumps(n.add_(1)), n)[1],
        lambda n: pickle.loads(pickle.dumps(n.add_(1))),
        lambda n: torch.arange(20).tensor_split(n.add_(1)),
        lambda n: torch.randint_like(torch.zeros(8), n[0].mul_(100)),
        lambda n: n.add_(1).tolist(),
        lambda n: (n * 2, n.apply_(lambda x: x + 1)),
        lambda n: (n * 2, n._lazy_clone().add_(1), n.add_(2)),
        restore_generator,
        ctc,
    ],
)
def test_torch_itself_reads_memory(use, origin):
    as_eager(lambda fuse: fuse(lambda n: use(origin(n)))(torch.tensor([2, 3])))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_repeats_no_write():
    def function(counter):
        counter += 1
        if (child := os.fork()) == 0:
            counter.numpy()
            os._exit(0)
        os.waitpid(child, 0)
        return counter

    as_eager(lambda fuse: fuse(function)(torch.zeros(1).share_memory_()))


def test_a_borrowed_array_is_read_at_once():
    def function():
        array, copies = np.zeros(4), []
        for _ in range(3):
            copies.append(torch.from_numpy(array).clone())
            array += 1
        return torch.stack(copies)[:, 0].tolist()

    assert add2.fuse(function)() == [0, 1, 2]


@pytest.mark.cuda
def test_a_cupy_alias():
    cupy = pytest.importorskip("cupy")

    def program(fuse):
        (x,) = vectors("cuda", 1)
        array = cupy.asarray(x)
        return fuse(lambda: [x.add_(1) * 2, float(array.max()), x * 3, array.fill(0)][:3])()

    as_eager(program)


@each_origin
def test_data_is_assigned_on_another_thread(origin, device):
    def function(x):
        holder = torch.empty_like(x)
        in_a_thread(setattr, holder, "data", origin(x).add_(1))
        return holder

    as_eager(lambda fuse: fuse(function)(*vectors(device, 1)))


@pytest.mark.slow
def test_another_thread_drops_the_readers_of_a_write_while_it_is_made():
    def drop(tensors):
        while tensors:
            del tensors[:20]
            time.sleep(1e-5)

    def function(x):
        buffer = torch.empty_like(x).copy_(x + 1)
        doubled = [buffer * 2 for _ in range(20_000)]
        results = [y + 1 for y in doubled]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(drop, doubled)
            buffer.flip(0)
        return results

    with recording_everything():
        for _ in range(3):
            assert torch.stack(add2.fuse(function)(torch.ones(4))).eq(5).all()


def test_a_producer_fills_one_row_while_the_other_is_read(device):
    def produce():
        while not done.is_set():
            ring[1].add_(1)

    ring, (w,), done = torch.ones(2, 64, device=device), vectors(device, 1, True), threading.Event()
    address, function = ring.data_ptr(), add2.fuse(lambda x: ((x + 1) * w).sum())
    with ThreadPoolExecutor(1) as thread:
        try:
            loss = function(ring[0])
            producer = thread.submit(produce)
            while ring[1, 0] == 1:
                pass
            for step in range(50):
                ring[0] = step
                loss = function(ring[0])
                ring[0] = -7
                assert torch.autograd.grad(loss, w)[0][0] == step + 1
        finally:
            done.set()
    producer.result()
    assert ring.data_ptr() == address
    assert kernels_run(add2.fuse(lambda: ring[0] * 2 + 1)) == 0  # It is no longer guarded.


@pytest.mark.parametrize("last", [F.relu6, lambda x: x.mean(-1)])
def test_torch_may_call_an_out_form_while_it_runs_deferred_steps(last, device):
    def function(x, w):
        return last(x @ w + x @ w.T + w @ x)

    with recording_everything():
        as_eager(lambda fuse: fuse(function)(*vectors(device, 2, size=(64, 64))))


def test_a_patched_function_of_torchs_is_not_taken_for_pure(device, monkeypatch):
    monkeypatch.setattr(F, "silu", lambda x: extension().read(x))
    as_eager(lambda fuse: fuse(lambda x: F.silu(x.mul_(2)))(*vectors(device, 1)))


def test_denormals_are_flushed_as_at_the_operators_line():
    def function(x):
        torch.set_flush_denormal(True)
        try:
            return x * 1e-20 * 1e-20
        finally:
            torch.set_flush_denormal(False)

    as_eager(lambda fuse: fuse(function)(torch.ones(4)))


def test_a_kernel_of_torchs_that_asks_for_a_pointer_in_parallel():
    def program(fuse):
        scores, targets = torch.randn(12, 2, 5, requires_grad=True), torch.randint(1, 5, (2, 3))
        losses = F.ctc_loss(scores.log_softmax(-1), targets, [12, 12], [3, 3], reduction="none")
        (w,) = vectors("cpu", 1, True, 2)
        return torch.autograd.grad(fuse(lambda: ((losses + 1) * w).sum())(), (scores, w))

    as_eager(program)


# ---- Between the forward and the backward pass


def centred_gradient(fuse, device, prepare):
    """Eager saves x - centre. fuse keeps x and centre instead."""
    (x,), (centre,) = vectors(device, 1, True, (64, 64)), vectors(device, 1)
    change = prepare(centre)
    loss = fuse(lambda: (x - centre).pow(2).sum())()
    change()
    return torch.autograd.grad(loss, x)


def update_statistics(centre):
    batch = torch.ones(4, len(centre), device=centre.device)
    return lambda: F.batch_norm(batch, centre, torch.ones_like(centre), training=True)


def resized(size):
    def prepare(centre):
        storage = centre.untyped_storage()
        return lambda: (storage.resize_(size), [torch.ones_like(centre) for _ in range(9)])

    return prepare


CHANGES = WRITERS | {
    "in place": lambda x: x.normal_,
    "out=": lambda x: lambda: torch.geqrf(x.new_ones(1, 64, 64), out=(x.new_empty(0), x[None])),
    "batch norm": update_statistics,
    "a slice of its storage": lambda x: x.new_empty(0).set_(x.untyped_storage()[:128]).zero_,
    "dlpack by keyword": lambda x: torch.from_dlpack(torch.to_dlpack(data=x)).zero_,
    "freed": resized(0),
    "resized to its own size": resized(256),
    "grown": lambda x: lambda: x.resize_(999).zero_(),
    "transposed": lambda x: lambda: x.unsqueeze_(0).t_(),
    "replaced": lambda x: lambda: setattr(x, "data", x + 1),
    "in another fused call": lambda x: add2.fuse(lambda: x.mul_(2).add_(1)),
    "its allocator reused": lambda x: lambda: x.untyped_storage().new().resize_(256).fill_(0),
}


@pytest.mark.parametrize("prepare", CHANGES.values(), ids=CHANGES)
def test_an_input_may_change_before_the_backward_pass(prepare, device):
    as_eager(lambda fuse: centred_gradient(fuse, device, prepare))


def test_the_saved_tensor_of_those_tests_is_indeed_recomputed(device):
    (x,), (centre,) = vectors(device, 1, True, (64, 64)), vectors(device, 1)
    result = add2.fuse(lambda: (x - centre).pow(2))()
    assert "aten::sub" in operators_run(lambda: centre.data.zero_())
    assert not torch.equal(result.grad_fn._saved_self, x)


def test_a_residual_in_place_around_a_fused_norm(device):
    def program(fuse):
        x, m = (x.bfloat16() for x in vectors(device, 2, True, (64, 64)))
        norm = fuse(lambda h: m[0] * (h.float() / h.float().pow(2).mean(-1, True)).bfloat16())
        h = x * 1
        h += norm(h) @ m
        return torch.autograd.grad(h.sum(), (x, m))

    as_eager(program)


def test_a_gradient_that_is_assigned_inside(device):
    def program(fuse):
        (p,), (noise,) = vectors(device, 1, grad=True), vectors(device, 1)
        fuse(lambda: (setattr(p, "grad", noise * 0.1), p * p))()
        noise.normal_()
        return p.grad

    as_eager(program)


def test_a_guard_moves_and_leaks_nothing(device):
    (x,), (w,) = vectors(device, 1), vectors(device, 1, grad=True)
    address, storage = x.data_ptr(), weakref.ref(x.untyped_storage())
    results = [add2.fuse(lambda x: (x + 1) * w)(x) for _ in range(3)]
    assert x.add_(1).data_ptr() == address
    results.append(add2.fuse(lambda x: (x + 1) * w)(x))
    expected = x + 1
    del x
    gc.collect()
    assert storage() is None
    assert_same(torch.autograd.grad(results[-1].sum(), w)[0], expected)


# ---- Streams


@pytest.mark.cuda
@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_input_is_reused_while_the_backward_pass_runs_on_another_stream(is_dropped):
    def program(fuse):
        (w,), (x,) = vectors("cuda", 1, True, 1 << 20), vectors("cuda", 1, size=1 << 20)
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loss = fuse(lambda x: ((x * 2 + 1) * w).sum())(x)
        torch.cuda.current_stream().wait_stream(side)
        x = None if is_dropped else x
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            gradient = torch.autograd.grad(loss, w)
        others = [torch.ones_like(w) for _ in range(4)] if is_dropped else x.zero_()
        torch.cuda.synchronize()
        return gradient, others

    as_eager(program)


@pytest.mark.cuda
def test_a_prefetching_thread_refills_an_input_during_the_backward_pass():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import add2, torch
        x, w = (torch.ones(1 << 20, device="cuda", requires_grad=x) for x in (False, True))
        function, thread = add2.fuse(lambda: ((x * 2 + 1) * w).sum()), ThreadPoolExecutor(1)
        for step in range(3):
            loss = function()
            torch.cuda.synchronize()
            if step == 0:
                thread.submit(torch.cuda.set_stream, torch.cuda.Stream()).result()
            torch.cuda._sleep(200_000_000)
            (gradient,) = torch.autograd.grad(loss, w)
            thread.submit(x.add_, 1).result()
            torch.cuda.synchronize()
            print(gradient.unique().item())
    """
    assert run_python(code).split() == ["3.0", "5.0", "7.0"]


@pytest.mark.cuda
def test_record_stream_holds_for_a_guarded_tensor():
    (w,), (x,) = vectors("cuda", 1, True, 1 << 20), vectors("cuda", 1, size=1 << 20)
    result, expected = add2.fuse(lambda x: (x + 1) * w)(x), x.clone()
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        copy = x.clone()
    x.record_stream(side)
    del x, result
    others = [torch.zeros_like(w) for _ in range(9)]
    torch.cuda.synchronize()
    assert torch.equal(copy, expected) and not any(map(torch.any, others))


@pytest.mark.cuda
def test_the_host_waits_only_for_unknown_code():
    def waits(work):
        warm_up(work)
        with torch.profiler.profile() as profile:
            work()
        return [x.name for x in profile.events()].count("cudaStreamSynchronize")

    layer = add2.fuse(nn.TransformerEncoderLayer(64, 4, 128, norm_first=True).cuda())
    (x,) = vectors("cuda", 1, True, (32, 8, 64))
    step = torch.utils.checkpoint.checkpoint
    assert waits(lambda: step(layer, layer(x), use_reentrant=False).sum().backward()) == 0
    assert waits(add2.fuse(lambda: (x * 2 + 1).data_ptr())) == 0
    assert waits(add2.fuse(lambda: extension().read(x * 2 + 1))) == 1


@pytest.mark.cuda
def test_a_result_is_allocated_in_the_pool_of_its_line():
    def function(x):
        before = x * 2 + 1
        with torch.cuda.use_mem_pool(pool):
            inside = x * 3 + 1
        return before, inside, x * 4 + 1

    pool, (x,) = torch.cuda.MemPool(), vectors("cuda", 1)
    for _ in range(2):
        results = add2.fuse(function)(x)
        segments = [(x["address"], x["total_size"]) for x in pool.snapshot()]
        found = [any(0 <= y.data_ptr() - at < size for at, size in segments) for y in results]
        assert found == [False, True, False]


# ---- Another torch


def test_an_operator_that_is_overridden_later_is_left_to_its_override(device):
    function, (x,) = add2.fuse(lambda x: -x.abs() * 2), vectors(device, 1)
    assert kernels_run(lambda: function(x)) == 1
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("neg", lambda x: x * -3, device.upper(), allow_override=True)
        assert_same(function(x), x.abs() * -6)
    assert_same(function(x), x.abs() * -2)


def test_a_missing_function_of_torchs_turns_deferring_off():
    code = """
        import warnings, torch, add2
        from support import kernels_run
        torch._C._ImperativeEngine = object
        function, x = add2.fuse(lambda x: x * x + x), torch.ones(3)
        with warnings.catch_warnings(record=True) as heard:
            print(function(x).tolist(), "fuses nothing" in str(heard[0].message))
        print(kernels_run(lambda: function(x)))
    """
    assert run_python(code, cwd=ROOT / "tests") == "[2.0, 2.0, 2.0] True\n0\n"


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_every_step_of_a_graphs_capture_is_watched():
    from add2._fuse import is_installed, watched

    found = {x.__name__ for x, effect in watched.builtins() if effect == add2._C.Effect.USES_GRAPH}
    steps = {x for x in vars(torch._C._CUDAGraph) if x.startswith("capture")}
    assert is_installed and {"replay", "capture_end"} <= found and steps <= found
