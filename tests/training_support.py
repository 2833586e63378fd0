"""Runs a piece of a training step with and without add2, and says what differed."""

import copy
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves

import add2
from support import Coverage, label, recording_everything

BF16, FP16, FP32 = DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def case_id(value):
    """For pytest's `ids`: a shape reads as 3x5, and a dtype as its name."""
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return label(value) if isinstance(value, torch.dtype) else None


def resident_threads(device):
    """How many threads the GPU holds at once. torch's random kernels launch no more than that."""
    if device == "cpu":
        return 2048
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count * properties.max_threads_per_multi_processor


def laid_out(x, layout):
    """The values of `x`, in memory of the named layout."""
    if layout == "contiguous":
        return x
    if layout == "channels last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    kind, count = layout.split()
    if kind == "offset":  # Dense, but it starts that many elements past an aligned address.
        return x.new_zeros(x.numel() + int(count))[int(count) :].view(x.shape).copy_(x)
    assert kind == "padded", layout  # Each row is followed by that many unused elements.
    return x.new_zeros(*x.shape[:-1], x.size(-1) + int(count))[..., : x.size(-1)].copy_(x)


def normal(shape, dtype, device="cuda", layout="contiguous", grad=False):
    return laid_out(torch.randn(shape, device=device).to(dtype), layout).requires_grad_(grad)


def cancelling(shape, axes, dtype, device="cuda", layout="contiguous"):
    """Small values among large ones that cancel over `axes`.

    A sum of ordinary values hardly ever shows its order once it is rounded to 16 bits. Here the
    rounding errors of the float32 accumulators are about as large as the result.
    """
    large = torch.rand(shape, device=device) * 2 ** (15 if dtype == FP16 else 20)
    is_large = torch.rand(shape, device=device) < 0.25
    is_large = is_large | is_large.flip(axes)
    values = torch.where(is_large, large - large.flip(axes), torch.randn(shape, device=device))
    return laid_out(values.to(dtype), layout)


def spoil(x, axis):
    """Puts special values in the first five slices along `axis`. The rest still show an order."""
    slices = x.detach().movedim(axis, 0)
    first, last = (0,) * (x.dim() - 1), (-1,) * (x.dim() - 1)
    slices[0][first], slices[1][last] = torch.nan, torch.inf
    slices[2][first], slices[2][last] = torch.inf, -torch.inf
    slices[3], slices[4] = -0.0, 1.5
    return x


@contextmanager
def taking_small_calls():
    """Lowers fuse's thresholds as `support.taking` does, but leaves enable() off."""
    add2._C.enable_rig(Coverage.EXACT, False)
    try:
        yield
    finally:
        add2._C.enable_rig(Coverage.GAINS, False)


def snapshot(results):
    """Each leaf by its path. A tensor is copied, since the next call may write to it."""
    return {
        keystr(path): (x.detach().clone(), x.stride()) if torch.is_tensor(x) else x
        for path, x in tree_flatten_with_path(results)[0]
    }


def outline(leaf):
    """All of a snapshot's leaf but a tensor's values."""
    if not isinstance(leaf, tuple):
        return leaf
    x, strides = leaf
    return f"{label(x.dtype)} {tuple(x.shape)} with strides {strides} on {x.device}"


def differing_bits(actual, expected):
    """A mask of them. On the CPU any NaN equals any other, as in `support.same_bits`."""
    if actual.is_complex():
        return differing_bits(*map(torch.view_as_real, (actual, expected))).any(-1)
    if not actual.is_floating_point():
        return actual != expected
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    mask = actual.view(bits) != expected.view(bits)
    return mask & ~(actual.isnan() & expected.isnan()) if actual.is_cpu else mask


def assert_same_snapshots(actual, expected, when):
    assert actual.keys() == expected.keys(), f"{when}, only one has {actual.keys() ^ expected}"
    for name in expected:
        got, wanted = outline(actual[name]), outline(expected[name])
        assert got == wanted, f"{when}, {name} is {got}, and eager's is {wanted}"
    pairs = {name: (actual[name][0], x[0]) for name, x in expected.items() if isinstance(x, tuple)}
    masks = {name: differing_bits(*pair) for name, pair in pairs.items()}
    # The host waits for the GPU only once, since a wait is slow while other tests share it.
    devices = {x.device for x in masks.values()}
    if not any(
        torch.stack([x.any() for x in masks.values() if x.device == d]).any() for d in devices
    ):
        return
    lines = []
    for name, mask in masks.items():
        if count := int(mask.sum()):
            first = tuple(mask.nonzero()[0].tolist())
            got, wanted = (x[first].item() for x in pairs[name])
            lines.append(
                f"{name}, {outline(expected[name])}, differs in {count} of {mask.numel()} "
                f"elements. At {first} it is {got!r}, and eager's is {wanted!r}."
            )
    raise AssertionError("\n".join([f"{when}, {len(lines)} of {len(masks)} differ:", *lines[:8]]))


def generator_state(device):
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()


def logged(work):
    """The result of `work()`, and the log of what add2 did in it."""
    results = []
    with torch.autograd.set_multithreading_enabled(False):  # The log is this thread's.
        log = add2._C.fuse_log(lambda: results.append(work()))
    return results[0], log


def kernels_that_ran(log):
    return [x for x in log.kernels if x.has_run and not x.is_rejected]


def fused_operators(log):
    """An operator that works in place, or on lists, goes by the name of the plain one."""
    names = (name for x in kernels_that_ran(log) for name in x.operators)
    return {name.rstrip("_").removeprefix("_foreach_") for name in names}


def described(log):
    kernels = [
        ("rejected" if x.is_rejected else "ran" if x.has_run else "not ready", x.operators)
        for x in log.kernels
    ]
    return f"The kernels: {kernels[:12]}. Left to torch: {sorted({x.name for x in log.left})}."


def assert_fused(log, operators):
    """`operators` is a string of names. Of "a|b", either will do."""
    found = fused_operators(log)
    missing = [x for x in operators.split() if found.isdisjoint(x.split("|"))]
    assert not missing, f"Not fused: {', '.join(missing)}. {described(log)}"


def assert_steps_as_eager(program, device, fused="", calls=4, context=taking_small_calls):
    """`program(fuse)` returns a step, whose results must be the same with add2.fuse as without.

    The last call but one is logged, and on a GPU must have run the operators `fused` in our
    kernels. Its log is returned. The last call runs backward passes on autograd's own threads, as
    a user's would.
    """

    def history(fuse):
        torch.manual_seed(1)
        step = program(fuse)

        def observed():
            return snapshot({**step(), "default generator": generator_state(device)})

        states, logs = zip(*(logged(observed) for _ in range(calls - 1)), strict=True)
        return [*states, observed()], logs[-1]

    expected, _ = history(lambda x: x)
    # The CPU has no kernels for these features. It records what a GPU would, and compiles nothing.
    with context(), recording_everything() if device == "cpu" else nullcontext():
        actual, log = history(add2.fuse)
    for number, pair in enumerate(zip(actual, expected, strict=True), 1):
        assert_same_snapshots(*pair, f"At call {number}")
    if device != "cpu":
        assert_fused(log, fused)
    return log


def with_gradients(function, inputs, like=torch.randn_like):
    """The results of a call, their gradients, and the other inputs, which it may have written."""
    outputs = [x for x in tree_leaves(function(*inputs)) if x is not None]
    tensors = {f"input {i}": x for i, x in enumerate(inputs) if torch.is_tensor(x)}
    for module in (x for x in inputs if isinstance(x, torch.nn.Module)):
        tensors |= module.state_dict(keep_vars=True)
    leaves = {name: x for name, x in tensors.items() if x.requires_grad}
    results = {"output": outputs} | {name: x for name, x in tensors.items() if name not in leaves}
    if ends := [x for x in outputs if x.requires_grad]:
        seeds = list(map(like, ends))
        gradients = torch.autograd.grad(ends, list(leaves.values()), seeds, allow_unused=True)
        results["gradient"] = dict(zip(leaves, gradients, strict=True))
    return results


def assert_as_eager(function, inputs, fused="", like=torch.randn_like, **options):
    """Compares calls of `function`, with gradients. `like(output)` makes an output's gradient."""

    def program(fuse):
        # Unlike clone, deepcopy keeps offsets, gaps and shared memory.
        form, copies = fuse(function), copy.deepcopy(inputs)
        return lambda: with_gradients(form, copies, like)

    device = next(x for x in inputs if torch.is_tensor(x)).device.type
    return assert_steps_as_eager(program, device, fused, **options)
