"""torch's global and thread-local settings that decide what an operator computes."""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

# The getters in torch._C. Those of the last two lines exist only in some builds and versions.
_NAMES = """
    _get_deterministic_algorithms _get_deterministic_algorithms_warn_only
    _get_deterministic_fill_uninitialized_memory
    _get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic
    _get_cublas_allow_fp16_accumulation _get_cublas_allow_fp16_reduced_precision_reduction
    _get_cublas_allow_bf16_reduced_precision_reduction _get_sm_carveout_experimental
    _get_blas_preferred_backend _get_linalg_preferred_backend
    _get_flash_sdp_enabled _get_fa3_sdp_enabled _get_mem_efficient_sdp_enabled
    _get_cudnn_sdp_enabled _get_math_sdp_enabled _get_overrideable_sdp_enabled
    _get_math_sdp_allow_fp16_bf16_reduction
    _get_fa4_sdp_enabled _get_cudnn_depthwise_kernel _get_cublaslt_prefer_grouped_gemm
    _get_native_aot_enabled _cuda_get_cudnn_benchmark_limit _cuda_tunableop_is_enabled
"""
_NAMES_THAT_NEED_A_GPU = "_cuda_getCublasWorkspaceSize _cuda_getCublasLtWorkspaceSize"


def _disabled_overrides() -> Hashable:
    """Later versions of torch override some CUDA kernels from Python, unless those are disabled."""
    state = getattr(sys.modules.get("torch._native.registry"), "_filter_state", None)
    return state and tuple(map(frozenset, vars(state).values()))


_GETTERS: list[Callable[[], Any]] = [
    *(getattr(torch._C, name) for name in _NAMES.split() if hasattr(torch._C, name)),
    *(
        getattr(torch._C, name)
        for name in _NAMES_THAT_NEED_A_GPU.split()
        if hasattr(torch._C, name) and torch.cuda.device_count()
    ),
    # These reflect `allow_tf32` too, whose own getters raise once both interfaces have been used.
    *(partial(torch._C._get_fp32_precision_getter, "cuda", x) for x in ("matmul", "conv", "rnn")),
    lambda: tuple(torch._C._get_sdp_priority_order()),
    torch.nn.attention.current_flash_attention_impl,
    # An assignment lands in the first of these, and `flags()` in the second. getattr is slow here.
    *(
        partial(vars(module).get, name)
        for module in (torch.backends.opt_einsum, vars(torch.backends.opt_einsum)["m"])
        for name in ("enabled", "strategy")
    ),
    _disabled_overrides,
    torch.get_default_dtype,
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    *(
        partial(get, device)
        for device in ("cpu", "cuda")
        for get in (torch.is_autocast_enabled, torch.get_autocast_dtype)
    ),
]


def kernel_flags() -> Hashable:
    """Every setting that picks a CUDA kernel. Each replay reads them, so this must stay cheap."""
    return tuple([get() for get in _GETTERS])


def autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    while autocast_depth() > depth:
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()
    while autocast_depth() < depth:
        torch.autocast_increment_nesting()


# What the context managers that Dynamo traces into a graph can change, as getters and setters.
_CONTEXTS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.is_grad_enabled, torch._C._set_grad_enabled),
    (autocast_depth, _set_autocast_depth),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *(
        (partial(get, device), partial(put, device))
        for device in ("cpu", "cuda")
        for get, put in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
    (torch._C._get_deterministic_algorithms, torch._C._set_deterministic_algorithms),
    (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    *(
        (getattr(torch._C, f"_get_{x}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{x}"))
        for x in ("flash", "mem_efficient", "cudnn", "math", "overrideable")
    ),
]


class Contexts:
    """The present state of those contexts. A graph that raises does not leave the ones it entered.

    As a context manager, this is for a run of the graph that the program must not notice.
    """

    def __init__(self) -> None:
        self._values = [get() for get, _ in _CONTEXTS]

    def restore(self) -> None:
        for (get, put), value in zip(_CONTEXTS, self._values, strict=True):
            if get() != value:
                put(value)

    def __enter__(self) -> None:
        # Autocast's cached copies of the weights must neither enter such a run nor come from it.
        torch.set_autocast_cache_enabled(False)

    def __exit__(self, *error: object) -> None:
        self.restore()
