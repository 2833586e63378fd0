"""Small models with the traps of real ones, and a comparison of whole programs with eager mode."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import add2
from add2._regions import region
from add2._replay import counters
from emulator import replaying_on
from support import same_bits

WIDTH = 16
STEPS_TO_REPLAY = 4  # The next step is the first that is replayed.
_traces = set()  # They would go with their model, and each test would spend its time on tracing.


class Block(nn.Module):
    """It has dropout, running statistics, an attribute, and two inputs that are used repeatedly."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm, self.scale = nn.BatchNorm1d(2 * WIDTH), 0.5

    def forward(self, x, context):
        hidden = self.norm(self.up(x * context + context)).tanh()
        return x + F.dropout(self.down(hidden), 0.25, self.training) * self.scale * x


class Model(nn.Module):
    """It is too large to be replayed whole. `call` may put a checkpoint around each block."""

    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.spare = nn.ModuleList(nn.Identity() for _ in range(48))

    def forward(self, x, call=lambda block, *args: block(*args)):
        x = self.stem(x).float()
        context = x.sin()
        for block in self.blocks:
            x = call(block, x, context)
        return self.head(x * context)


class Loop:
    """A model, its optimizer, and all that a program has seen of them."""

    def __init__(self, device, replays, make=Model):
        torch.manual_seed(0)
        self.device, self.replays, self.seen = device, replays, []
        self.model = make().to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        if replays:
            assert add2.fuse(self.model, replay=True) is self.model
            add2.fuse(self.optimizer)

    def batch(self, rows=8):
        return torch.randn(rows, WIDTH, device=self.device)

    def autocast(self, enabled=True):
        return torch.autocast(self.device, torch.bfloat16) if enabled else nullcontext()

    def see(self, *values):
        self.seen += [x.detach().clone() if torch.is_tensor(x) else x for x in tree_leaves(values)]

    def loss(self, x=None, **options):
        result = self.model(self.batch() if x is None else x, **options)
        self.see(result, result.stride())
        return result.float().square().mean()

    def update(self):
        self.see([x.grad for x in self.model.parameters()])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def steps(self, count=STEPS_TO_REPLAY + 2, **options):
        for _ in range(count):
            self.loss(**options).backward()
            self.update()

    def outcome(self):
        self.see(self.model.state_dict(), torch.rand(4, device=self.device))
        return self.seen


def differentiable_gradients(loss, inputs):
    """A GPU's backward pass has a thread of its own, whose nodes get the lowest numbers."""
    call = partial(torch.autograd.grad, loss, inputs, create_graph=True, allow_unused=True)
    with ThreadPoolExecutor(1) as thread:
        return call() if loss.is_cuda else thread.submit(call).result()


def _bytes_on_gpu(values):
    tensors = [x for x in values if torch.is_tensor(x) and x.is_cuda]
    flat = [x.flatten().clone(memory_format=torch.contiguous_format) for x in tensors]
    return torch.cat([x.view(torch.uint8) for x in flat] or [torch.empty(0)])


def differences(actual, expected):
    def is_same(a, b):
        if torch.is_tensor(a) and torch.is_tensor(b) and a.is_cuda and are_equal_on_gpu:
            return (a.dtype, a.shape, a.stride()) == (b.dtype, b.shape, b.stride())
        if torch.is_tensor(a) and torch.is_tensor(b):
            return same_bits(a, b) and a.stride() == b.stride()
        return type(a) is type(b) and a == b

    assert len(actual) == len(expected)
    # One comparison for all, since each waits for a GPU that many processes may share.
    are_equal_on_gpu = torch.equal(_bytes_on_gpu(actual), _bytes_on_gpu(expected))
    return [i for i, pair in enumerate(zip(actual, expected, strict=True)) if not is_same(*pair)]


def replays():
    """How many forward and backward passes were replayed since the last time."""
    found = [(x.replayed, x.backward_replayed) for x in counters.counts()]
    for x in counters._all.values():
        x.replayed = x.backward_replayed = 0
    return sum(x for x, _ in found), sum(x for _, x in found)


def reasons():
    return [x for counts in counters.counts() for x in counts.not_replayed]


def assert_as_eager(program, device, make=Model):
    """`program(loop)` sees the same with replay as without add2. Returns what it returns with."""
    outcomes = []
    for is_replayed in (False, True):
        counters.reset()
        with replaying_on(device):
            result = program(loop := Loop(device, is_replayed, make))
        outcomes.append(loop.outcome())
    shared = region._shared.items()
    _traces.update(x for kind, y in shared if "<locals>" not in kind.__qualname__ for x in y.traces)
    assert not differences(*outcomes), reasons()
    return result
