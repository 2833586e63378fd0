"""What a torch function may do to its tensors, as far as its name tells."""

import enum
from typing import Any

from . import formulas


class Role(enum.IntEnum):
    """As in kernel/fuse/recorder.h."""

    UNKNOWN = 0  # Anything: all that has been recorded is run first.
    WRITES = 1  # The same, and it is known to overwrite an argument.
    READS = 2  # It only reads its arguments, so only they are computed.
    QUERY = 3  # It looks at no element.
    SHAPE_QUERY = 4
    POINTWISE = 5  # It may be recorded, and its numbers are values.
    STRUCTURAL = 6  # It may be recorded, and its numbers are sizes, axes or exponents.


_NAMES = {
    Role.QUERY: """
        dtype device layout is_cuda is_cpu is_meta is_sparse is_nested is_quantized
        is_floating_point is_complex element_size itemsize requires_grad is_leaf get_device
        result_type hash
    """,
    Role.SHAPE_QUERY: """
        shape size dim ndim ndimension numel nelement stride len is_contiguous nbytes storage_offset
    """,
    Role.READS: """
        mean sum prod amax amin argmax argmin var std var_mean norm vector_norm linalg_vector_norm
        logsumexp any all cumsum softmax log_softmax layer_norm rms_norm group_norm linear matmul
        rmatmul mm bmm addmm einsum scaled_dot_product_attention item tolist
    """,
    Role.POINTWISE: """
        radd rmul rdiv truediv rtruediv idiv iadd isub imul itruediv subtract multiply divide
        true_divide negative absolute clip square and or xor invert rand ror rxor iand ior ixor
        greater less greater_equal less_equal not_equal isinf isfinite relu6 expit
    """,
    Role.STRUCTURAL: """
        pow rpow ipow hardtanh round cat concat concatenate stack max min to type type_as float
        double half bfloat16 int long bool contiguous clone copy zeros_like ones_like getitem
        setitem view view_as reshape reshape_as flatten unflatten transpose swapaxes permute movedim
        t T mT squeeze unsqueeze expand expand_as broadcast_to chunk split tensor_split unbind
        narrow select detach data
    """,
}
_ROLES = dict.fromkeys(formulas.NAMES, Role.POINTWISE)
_ROLES |= {name: role for role, names in _NAMES.items() for name in names.split()}
_IN_PLACE_DUNDERS = """
    iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift setitem
""".split()  # noqa: SIM905


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)  # Of a property's getter.
    return str(
        getattr(
            owner if type(function).__name__ == "method-wrapper" else function, "__name__", function
        )
    )


def writes(function: Any) -> bool:
    name = name_of(function).partition(".")[0]
    return name.strip("_") in _IN_PLACE_DUNDERS if name.endswith("__") else name.endswith("_")


def role_of(function: Any) -> Role:
    name = name_of(function)
    home = getattr(function, "__module__", None) or "torch"
    # These two turn a tensor into a number, where `int` and `float` cast it.
    if name in ("__int__", "__float__", "__bool__"):
        return Role.READS
    role = _ROLES.get(name.strip("_").removeprefix("special_"), Role.UNKNOWN)
    if not home.startswith("torch") or home.startswith("torch._ops") or name == "rand":
        role = Role.UNKNOWN
    return Role.WRITES if writes(function) and role < Role.POINTWISE else role
