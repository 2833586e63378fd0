"""Compiles the norms that common models call under enable(), into the package. setup.py runs it.

Their source comes from fuse's generator, so this has to wait for the binary.
"""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from .._extension import C
from . import cache, cuda_entry

# Swin, ConvNeXt, ViT, BERT, GPT-2 and Whisper; then diffusion and language models.
LAYER_NORMS = (96, 192, 384, 768, 1024, 1280)
RMS_NORMS = (128, 2048, 4096)


def recipes() -> Iterator[tuple[str, str]]:
    aten = torch.ops.aten
    for length in {*LAYER_NORMS, *RMS_NORMS}:
        x = torch.ones(32, length, dtype=torch.bfloat16)
        weight, bias = (torch.ones(length, dtype=torch.bfloat16) for _ in range(2))
        if length in RMS_NORMS:
            yield C.fuse_plan_norm(partial(aten._fused_rms_norm, x, [length], weight, 1e-6))
        if length in LAYER_NORMS:
            yield C.fuse_plan_norm(partial(aten.native_layer_norm, x, [length], weight, bias, 1e-5))
            yield from C.fuse_plan_norm_gradients(length)


def main() -> None:
    def build(source: str, kernel: str, architecture: int) -> None:
        entry, make = cuda_entry(source, kernel, architecture)
        entry.stock(make())

    shutil.rmtree(cache.STOCK, ignore_errors=True)
    cache.STOCK.mkdir()
    orders = [(*recipe, x) for recipe in set(recipes()) for x in C.cuda_architectures or ()]
    with ThreadPoolExecutor() as threads:
        list(threads.map(build, *zip(*orders, strict=True)))
