"""foreach_add_ and foreach_lerp_."""

import itertools

import pytest
import torch

import add2
from support import DTYPES, FLOATS, label, operators_run, random, same_bits

SIZES = [0, 1, 3, 7, 255, 1024, 1025, 2048, 4099, 70_001]


def views_of_a_flat_buffer(sizes, dtype, device, gap):
    flat = random((sum(sizes) + gap * (len(sizes) + 1),), dtype, device)
    starts = itertools.accumulate((size + gap for size in sizes), initial=gap)
    return flat, [(start, size) for start, size in zip(starts, sizes, strict=False)]


def cut(flat, spans):
    return [flat.narrow(0, *span) for span in spans]


def lerp(start, end, weight):
    wide = torch.promote_types(torch.result_type(start, end), torch.float32)
    return start.copy_(torch.lerp(start.to(wide), end.to(wide), weight))


@pytest.mark.parametrize(
    "dtypes",
    [*((d, d) for d in DTYPES), *itertools.permutations(FLOATS, 2), (torch.float32, torch.int32)],
    ids=lambda pair: "-".join(map(label, pair)),
)
@pytest.mark.parametrize("gaps", [(0, 0), (1, 2)])
def test_add_on_misaligned_views(dtypes, gaps, device):
    (flat, spans), (source, source_spans) = (
        views_of_a_flat_buffer(SIZES * 3, dtype, device, gap)
        for dtype, gap in zip(dtypes, gaps, strict=True)
    )
    expected, others = flat.clone(), cut(source, source_spans)
    for target, other in zip(cut(expected, spans), others, strict=True):
        add2.add_(target, other, alpha=3)
    assert add2.foreach_add_(cut(flat, spans), others, alpha=3) is None
    assert same_bits(flat, expected)


@pytest.mark.parametrize(
    "dtypes", list(itertools.product(FLOATS, FLOATS)), ids=lambda pair: "-".join(map(label, pair))
)
def test_lerp(dtypes, device):
    for weight in (
        0,
        0.01,
        0.75,
        1,
        torch.tensor(0.3),
        torch.tensor(0.3, dtype=torch.bfloat16, device=device),
    ):
        tensors, ends = ([random((n + 1,), dtype, device)[1:] for n in SIZES] for dtype in dtypes)
        expected = [
            lerp(x.clone(), end, float(weight)) for x, end in zip(tensors, ends, strict=True)
        ]
        add2.foreach_lerp_(tensors, ends, weight)
        exact = {"rtol": 0, "atol": 0} if device == "cuda" else {}
        torch.testing.assert_close(tensors, expected, **exact)


def test_many_tensors_of_any_layout_and_dtype(device):
    def pairs():
        torch.manual_seed(0)
        with torch.device(device):
            yield from ((torch.randn(n), torch.randn(n).to(FLOATS[n % 4])) for n in range(700))
            yield torch.randn(8, 6).T, torch.randn(8, 6).T
            yield torch.randn(8, 6).T, torch.randn(6, 8)
            yield torch.randn(8, 6)[:, ::2], torch.randn(3)
            yield torch.randn(()), torch.randn((), device="cpu")

    for ours, theirs in [
        (add2.foreach_add_, torch.Tensor.add_),
        (
            lambda *lists: add2.foreach_lerp_(*lists, 0.25),
            lambda x, end: lerp(x, end.to(device), 0.25),
        ),
    ]:
        tensors, others = zip(*pairs(), strict=True)
        ours(tensors, others)
        torch.testing.assert_close(list(tensors), [theirs(*pair) for pair in pairs()])
        assert {x._version for x in tensors} == {1}


def test_pairs_that_share_memory_run_in_order(device):
    a, b = torch.ones(100_000, device=device), torch.ones(100_000, device=device)
    add2.foreach_add_([a, a, b, a], [b, b, a, a])
    assert (a.unique().tolist(), b.unique().tolist()) == ([6], [4])


def test_parameters_from_a_generator(device):
    model, average = (torch.nn.Linear(3, 3, device=device) for _ in range(2))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        add2.foreach_lerp_(average.parameters(), model.parameters(), 1.0)
    with torch.no_grad():
        ran = operators_run(
            lambda: add2.foreach_lerp_(average.parameters(), model.parameters(), 1.0)
        )
    assert ran == ["add2::foreach_lerp_"] and torch.equal(average.weight, model.weight)


def test_gradients():
    def update(a, b):
        a = a.clone()
        add2.foreach_add_([a], [b], alpha=2)
        add2.foreach_lerp_([a], [b], 0.3)
        return a

    assert torch.autograd.gradcheck(
        update, [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    )


@pytest.mark.parametrize(
    "operator",
    [add2.foreach_add_, lambda *lists: add2.foreach_lerp_(*lists, 0.5)],
    ids=["add", "lerp"],
)
@pytest.mark.parametrize("with_grad", [False, True])
def test_the_whole_list_is_checked_first(operator, with_grad, device):
    with torch.device(device):
        first, good, square = (
            torch.zeros(3),
            torch.ones(3, requires_grad=with_grad),
            torch.ones(3, 3),
        )
        bad_pairs = [
            (torch.ones(4), good),
            (torch.ones(3).long(), good),
            (torch.ones(3), square),
            (square, square.T),
            (torch.ones(1).expand(3), good),
            (torch.ones(3), torch.ones(3, device="meta")),
            (torch.ones(3, requires_grad=True), good),
        ]
    for target, other in bad_pairs:
        with pytest.raises(RuntimeError, match="at index 1"):
            operator([first, target], [good, other])
    with pytest.raises(RuntimeError, match="same number of tensors"):
        operator([first, square], [good])
    with pytest.raises(TypeError, match=r"`tensors\[1\]` must be a Tensor"):
        operator([first, None], [good, good])
    assert not first.any() and first._version == 0
    operator([], [])


def test_a_pair_that_torch_refuses_leaves_the_list_unwritten(device):
    first, rare = torch.zeros(3, device=device), torch.ones(3, device=device).to(torch.uint16)
    for target, other in [(rare, rare), (first.to_sparse(), first + 1)]:
        with pytest.raises(RuntimeError, match="at index 1"):
            add2.foreach_add_([first, target], [first + 1, other])
    assert not first.any()


def test_bad_weights(device):
    x = [torch.ones(3, device=device)]
    with pytest.raises(RuntimeError, match="`weight` must be a number or a real 0-dim"):
        add2.foreach_lerp_(x, x, x[0])
    with pytest.raises(TypeError, match="`weight` must be a number"):
        add2.foreach_lerp_(x, x, "half")
    with pytest.raises(RuntimeError, match="floating point"):
        add2.foreach_lerp_([x[0].long()], [x[0].long()], 0.5)


@pytest.mark.cuda
def test_a_graph_follows_the_weight():
    tensors = [torch.zeros(n, device="cuda") for n in range(1, 400)]
    ends, weight = (
        [torch.ones_like(x, dtype=torch.bfloat16) for x in tensors],
        torch.zeros((), device="cuda"),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add2.foreach_lerp_(tensors, ends, weight)
        add2.foreach_add_(tensors, ends)
    weight.fill_(0.25)
    graph.replay()
    assert torch.cat(tensors).unique().tolist() == [1.25]


@pytest.mark.cuda
def test_few_launches():
    tensors = [torch.zeros(10, device="cuda") for _ in range(1000)]
    others = [x.bfloat16() for x in tensors]
    with torch.profiler.profile() as profile:
        add2.foreach_add_(tensors, others)
        torch.cuda.synchronize()
    assert 1 <= sum("add2::cuda::kernel" in event.name for event in profile.events()) <= 7


@pytest.mark.cuda
def test_a_tensor_past_32_bits():
    a = torch.ones(2**31 + 5, dtype=torch.int8, device="cuda")
    add2.foreach_add_([a], [a])
    assert (a.min(), a.max()) == (2, 2)
