"""Single calls of torch's own operators with add2.enable() on and off, and beside torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import add2
import peers
from cases import Maker
from results import Goal, Results, Row, argument_parser, with_progress
from timing import Clock, Work, device_clock, memory_limit, race, wall_clock

Call = tuple[Callable[..., Tensor], Callable[[Maker], tuple[Tensor, ...]]]


def heads(new: Maker, count: int = 32) -> Tensor:
    return new(16, 1024, count, 128).transpose(1, 2)


def masked(new: Maker) -> tuple[Tensor, Tensor]:
    return new(8, 12, 1024, 1024), new(8, 1, 1024, 1024, dtype=torch.bool)


# fmt: off
CALLS: dict[str, Call] = {
    "times a row": (torch.mul, lambda new: (new(16384, 4096), new(4096))),
    "times an fp32 column": (torch.mul, lambda new: (new(16384, 4096), new.f32(16384, 1))),
    "swapped heads times cos": (torch.mul, lambda new: (heads(new), new(1024, 128))),
    "channels-last times a gate": (torch.mul, lambda new: (new.channels_last(256, 144, 56, 56), new(256, 144, 1, 1))),
    "product of two chunks": (torch.mul, lambda new: new(16384, 8192).chunk(2, -1)),
    "minus a column": (torch.sub, lambda new: (new(16384, 4096), new(16384, 1))),
    "over a column": (torch.div, lambda new: (new(16384, 4096), new(16384, 1))),
    "neg of half of each head": (torch.neg, lambda new: (heads(new)[..., 64:],)),
    "silu of a chunk": (F.silu, lambda new: (new(16384, 8192)[:, :4096],)),
    "gelu of a chunk": (F.gelu, lambda new: (new(16384, 8192)[:, :4096],)),
    "where, one mask for all heads": (lambda x, mask, low: torch.where(mask, x, low), lambda new: (*masked(new), new())),
    "masked_fill, the same": (lambda x, mask: x.masked_fill(mask, -1e4), masked),
    "addcmul with a row": (torch.addcmul, lambda new: (new(16384, 4096), new(16384, 4096), new(4096))),
    "bf16 to fp32": (Tensor.float, lambda new: (new(16384, 4096),)),
    "uint8 to fp32": (Tensor.float, lambda new: (new(16384, 4096, dtype=torch.uint8),)),
    "contiguous of swapped heads": (Tensor.contiguous, lambda new: (heads(new),)),
    "contiguous of a transpose": (Tensor.contiguous, lambda new: (new(8192, 8192).T,)),
    "to channels-last": (lambda x: x.contiguous(memory_format=torch.channels_last), lambda new: (new(128, 256, 56, 56),)),
    "key heads repeated": (lambda x: x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2), lambda new: (heads(new, 8),)),
    "cat of rotary halves": (lambda a, b: torch.cat((a, b), -1), lambda new: (-heads(new)[..., 64:], heads(new)[..., :64])),
    "stack of odd and even": (lambda x: torch.stack((x[..., 1::2], x[..., ::2]), -1), lambda new: (new(16, 32, 1024, 128),)),
    "pad of a video": (lambda x: F.pad(x, (1, 1, 1, 1, 2, 0)), lambda new: (new(1, 96, 4, 480, 832),)),
    "roll of windows": (lambda x: x.roll((-3, -3), (1, 2)), lambda new: (new(256, 56, 56, 96),)),
    "nearest upsampling": (lambda x: F.interpolate(x, scale_factor=2), lambda new: (new(4, 256, 256, 256),)),
    "batch norm, channels-last": (lambda x, c, v: F.batch_norm(x, c, v, c, c), lambda new: (new.channels_last(256, 144, 56, 56), new(144), new(144).abs())),
}
# fmt: on


def clocks_on_and_off(work: Work, device: str, calls: int) -> dict[str, Clock]:
    """Checks the result first. A CUDA graph keeps the kernels that it was captured with."""
    expected = work()
    with add2.enabled(device):
        peers.check("add2", work(), expected, exact=True)
        if device == "cuda":
            on = device_clock(work, calls)
    if device == "cuda":
        return {"on": on, "off": device_clock(work, calls)}
    off = wall_clock(work, calls, device)
    return {"on": add2.enabled(device)(off), "off": off}


def measure(name: str, device: str, compiles: bool) -> Row:
    function, make = CALLS[name]
    operands = make(Maker(device))
    work = partial(function, *operands)
    clocks = clocks_on_and_off(work, device, 5)
    if compiles:
        torch.compiler.reset()
        compiled: Any = partial(torch.compile(lambda *xs: function(*xs), dynamic=False), *operands)
        compiled()
        clocks["compile"] = (
            device_clock(compiled, 5) if device == "cuda" else wall_clock(compiled, 5, device)
        )
    goal = Goal(0.75) if name.startswith("pad") else Goal(0.97, "compile") if compiles else None
    return Row("one call", name, race(clocks, 7), sum(x.nbytes for x in (work(), *operands)), goal)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--only", default="", metavar="TEXT", help="the calls whose name has this")
    options = parser.parse_args()
    names = [name for name in CALLS if options.only in name]
    results = Results.start(options.device, memory_limit(options.device))
    for name in with_progress(names, names):
        results.rows.append(measure(name, options.device, options.compile))
        torch.cuda.empty_cache()
    results.finish(options.json)


if __name__ == "__main__":
    main()
