"""The layouts that compare.py times, each with the goal that it is held to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, bfloat16, float16, float32, int8

from results import Goal


@dataclass(frozen=True)
class Maker:
    """Makes random operands: `new(4, 8)` is a bf16 matrix."""

    device: str

    def __call__(self, *shape: int, dtype: torch.dtype = bfloat16) -> Tensor:
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(shape, dtype=dtype, device=self.device)
        top = 2 if dtype == torch.bool else 100
        return torch.randint(top, shape, dtype=dtype, device=self.device)

    def f32(self, *shape: int) -> Tensor:
        return self(*shape, dtype=float32)

    def channels_last(self, batch: int, channels: int, *pixels: int) -> Tensor:
        return self(batch, *pixels, channels).movedim(-1, 1)


@dataclass(frozen=True)
class Case:
    name: str
    goal: Goal | None
    operands: Callable[[Maker], tuple[Tensor, ...]]
    operator: str = "add"


DENSE, UNEVEN, LAYOUT = Goal(0.99, "torch"), Goal(0.93), Goal(0.90)
SHORT_INNER, ODD_TRANSPOSE = Goal(0.90), Goal(0.90)

# fmt: off
GPU_CASES = [
    Case("dense fp32 2^24", DENSE, lambda new: (new.f32(2**24), new.f32(2**24))),
    Case("dense fp32", DENSE, lambda new: (new.f32(2**26), new.f32(2**26))),
    Case("dense", DENSE, lambda new: (new(2**27), new(2**27))),
    Case("dense int8", DENSE, lambda new: (new(2**28, dtype=int8), new(2**28, dtype=int8))),
    Case("offset", UNEVEN, lambda new: (new(2**27 + 1)[1:], new(2**27))),
    Case("two offsets fp32", UNEVEN, lambda new: (new.f32(2**26 + 1)[1:], new.f32(2**26 + 3)[3:])),
    Case("offset int8", UNEVEN, lambda new: (new(2**28 + 5, dtype=int8)[5:], new(2**28, dtype=int8))),
    Case("fp32 + bf16", UNEVEN, lambda new: (new.f32(2**26), new(2**26))),
    Case("fp16 + bf16", UNEVEN, lambda new: (new(2**26, dtype=float16), new(2**26))),
    Case("row bias", LAYOUT, lambda new: (new(32768, 4096), new(4096))),
    Case("column", LAYOUT, lambda new: (new(32768, 4096), new(32768, 1))),
    Case("conv bias", LAYOUT, lambda new: (new(128, 256, 56, 56), new(256, 1, 1))),
    Case("video VAE bias", LAYOUT, lambda new: (new.channels_last(1, 96, 4, 480, 832), new(96, 1, 1, 1))),
    Case("attention mask", LAYOUT, lambda new: (new(4, 32, 1024, 1024), new(4, 1, 1024, 1024))),
    Case("outer fp32", LAYOUT, lambda new: (new.f32(8192, 1), new.f32(1, 8192))),
    Case("row slice", LAYOUT, lambda new: (new(32768, 8192)[:, :4096], new(32768, 4096))),
    Case("heads swapped", LAYOUT, lambda new: (new(16, 2048, 32, 128), new(16, 32, 2048, 128).transpose(1, 2))),
    Case("a + b.T fp32", LAYOUT, lambda new: (new.f32(8192, 8192), new.f32(8192, 8192).T)),
    Case("a + b.T", LAYOUT, lambda new: (new(8192, 16384), new(16384, 8192).T)),
    Case("NCHW + NHWC", LAYOUT, lambda new: (new(128, 256, 56, 56), new.channels_last(128, 256, 56, 56))),
    Case("diffusion residual", Goal(0.80), lambda new: (new(1, 2240, 7800).mT, new(1, 7800, 2240))),
    Case("bias of 3", SHORT_INNER, lambda new: (new(2**25, 3), new(3))),
    Case("column of 3", SHORT_INNER, lambda new: (new(2**25, 3), new(2**25, 1))),
    Case("7x7 conv bias", SHORT_INNER, lambda new: (new(1024, 2048, 7, 7), new(2048, 1, 1))),
    Case("mask on 49 x 49 windows", SHORT_INNER, lambda new: (new(256, 64, 3, 49, 49), new(64, 1, 49, 49))),
    Case("bias of 50257", SHORT_INNER, lambda new: (new(2048, 50257), new(50257))),
    Case("odd a + b.T fp32", ODD_TRANSPOSE, lambda new: (new.f32(8191, 8193), new.f32(8193, 8191).T)),
    Case("odd a + b.T", ODD_TRANSPOSE, lambda new: (new(10001, 12345), new(12345, 10001).T)),
    Case("7x7 NCHW + NHWC", ODD_TRANSPOSE, lambda new: (new(1024, 2048, 7, 7), new.channels_last(1024, 2048, 7, 7))),
    Case("14x14 NHWC + NCHW", ODD_TRANSPOSE, lambda new: (new.channels_last(512, 1024, 14, 14), new(512, 1024, 14, 14))),
    Case("RGB NCHW + NHWC", ODD_TRANSPOSE, lambda new: (new(128, 3, 512, 512), new.channels_last(128, 3, 512, 512))),
]

GPU_FUSED_CASES = [
    Case("sigmoid", UNEVEN, lambda new: (new(2**27),), "sigmoid"),
    Case("sigmoid fp32", UNEVEN, lambda new: (new.f32(2**26),), "sigmoid"),
    Case("sigmoid_backward", UNEVEN, lambda new: (new(2**27), new(2**27)), "sigmoid_backward"),
    Case("sigmoid_backward fp32", UNEVEN, lambda new: (new.f32(2**26), new.f32(2**26)), "sigmoid_backward"),
    Case("a*a + b*b fp32", Goal(0.97), lambda new: (new.f32(2**26), new.f32(2**26)), "add_squares"),
    Case("its two gradients", Goal(0.97), lambda new: (new.f32(2**26), new.f32(2**26), new.f32(2**26)), "add_squares gradients"),
    Case("r + g * u, gate [B, 1, D]", UNEVEN, lambda new: (new(1, 32640, 4096), new(1, 1, 4096), new(1, 32640, 4096)), "gated_add"),
    Case("gate [B, S, 1]", UNEVEN, lambda new: (new(2, 16384, 3072), new(2, 16384, 1), new(2, 16384, 3072)), "gated_add"),
    Case("full gate", UNEVEN, lambda new: (new(2, 16384, 3072), new(2, 16384, 3072), new(2, 16384, 3072)), "gated_add"),
    Case("gate cut from six", UNEVEN, lambda new: (new(8, 4096, 3072), new(8, 6, 3072)[:, 2:3], new(8, 4096, 3072)), "gated_add"),
    Case("transposed residual", UNEVEN, lambda new: (new(1, 4096, 32640).mT, new(1, 1, 4096), new(1, 32640, 4096)), "gated_add"),
    Case("fp32 residual", UNEVEN, lambda new: (new.f32(2, 16384, 3072), new(2, 1, 3072), new(2, 16384, 3072)), "gated_add"),
]

CPU_DENSE, CPU_LAYOUT = Goal(0.95, "torch"), Goal(2, "torch")

CPU_CASES = [
    Case("dense fp32 2^20", CPU_DENSE, lambda new: (new.f32(2**20), new.f32(2**20))),
    Case("dense fp32", CPU_DENSE, lambda new: (new.f32(2**22), new.f32(2**22))),
    Case("dense", CPU_DENSE, lambda new: (new(2**22), new(2**22))),
    Case("dense fp16", CPU_DENSE, lambda new: (new(2**22, dtype=float16), new(2**22, dtype=float16))),
    Case("dense int8", CPU_DENSE, lambda new: (new(2**23, dtype=int8), new(2**23, dtype=int8))),
    Case("fp32 + bf16", CPU_LAYOUT, lambda new: (new.f32(2**22), new(2**22))),
    Case("fp16 + bf16", CPU_LAYOUT, lambda new: (new(2**22, dtype=float16), new(2**22))),
    Case("row bias fp32", None, lambda new: (new.f32(1024, 4096), new.f32(4096))),
    Case("conv bias fp32", None, lambda new: (new.f32(8, 128, 56, 56), new.f32(128, 1, 1))),
    Case("bias of 3 fp32", None, lambda new: (new.f32(2**20, 3), new.f32(3))),
    Case("a + b.T fp32", CPU_LAYOUT, lambda new: (new.f32(2048, 2048), new.f32(2048, 2048).T)),
    Case("a + b.T", CPU_LAYOUT, lambda new: (new(2048, 2048), new(2048, 2048).T)),
    Case("odd a + b.T fp32", CPU_LAYOUT, lambda new: (new.f32(2001, 1999), new.f32(1999, 2001).T)),
    Case("NCHW + NHWC", CPU_LAYOUT, lambda new: (new(8, 128, 56, 56), new.channels_last(8, 128, 56, 56))),
]

CPU_FUSED_CASES = [
    Case("sigmoid", Goal(0.9, "torch"), lambda new: (new(2**22),), "sigmoid"),
    Case("sigmoid fp32", Goal(0.9, "torch"), lambda new: (new.f32(2**22),), "sigmoid"),
    Case("sigmoid_backward", Goal(0.9, "torch"), lambda new: (new(2**22), new(2**22)), "sigmoid_backward"),
    Case("sigmoid_backward fp32", Goal(0.9, "torch"), lambda new: (new.f32(2**22), new.f32(2**22)), "sigmoid_backward"),
    Case("a*a + b*b fp32", None, lambda new: (new.f32(2**22), new.f32(2**22)), "add_squares"),
    Case("r + g * u", None, lambda new: (new(1, 1024, 4096), new(1, 1, 4096), new(1, 1024, 4096)), "gated_add"),
]
# fmt: on
