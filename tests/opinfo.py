"""torch's database of operators and samples, forward and backward, with enable() on against off.

With --fuse, each sample is also a fused call whose inputs are promises.

The tests run a seeded part. For all of it: python tests/opinfo.py --device cuda [--shard 0 4]
"""

import argparse
import random
import re
import warnings

import torch
from torch.utils._pytree import tree_leaves

import add2
import support

DTYPES = [torch.bfloat16, torch.float32]


def outcome(op, sample, fuse=None):
    """The results and gradients, or the error's type."""
    torch.manual_seed(0)
    try:
        sample = sample.transform(
            lambda x: x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        )

        def call():
            own = sample.transform(copy_of) if fuse else sample
            returned = tree_leaves(op(own.input, *own.args, **own.kwargs))
            return [copy_of(x) if fuse else x for x in returned if torch.is_tensor(x)]

        results = (fuse(call) if fuse else call)()
        leaves = [
            x
            for x in tree_leaves((sample.input, sample.args, sample.kwargs))
            if torch.is_tensor(x) and x.requires_grad
        ]
        ends = [x for x in results if x.requires_grad and x.layout == torch.strided]
        if ends and leaves:
            results += torch.autograd.grad(
                ends, leaves, list(map(torch.randn_like, ends)), allow_unused=True
            )
        return [
            x.detach().resolve_conj().resolve_neg()
            for x in results
            if x is not None and x.layout == torch.strided
        ]
    except Exception as error:
        return type(error)


def copy_of(x):
    is_dense = torch.is_tensor(x) and x.layout == torch.strided and x.is_contiguous()
    return x.clone() if is_dense else x


def agree(a, b):
    if not isinstance(a, list) or not isinstance(b, list):
        return a == b
    return len(a) == len(b) and all(
        x.stride() == y.stride() and support.same_bits(x, y) for x, y in zip(a, b, strict=True)
    )


def is_torchs_own(op, sample, device, fuses):
    """Whether a difference comes from a kernel of torch's that adds in no fixed order."""
    wanted = outcome(op, sample)
    if not all(agree(outcome(op, sample), wanted) for _ in range(30)):
        return True
    if fuses:
        return False
    # The order may change only once in a long while. Then the difference must vanish where
    # torch replaces or refuses such kernels, and each call that we take must have torch's bits.
    with add2.enabled(device, verify=True):
        verified = outcome(op, sample)
    torch.use_deterministic_algorithms(True)
    try:
        expected = outcome(op, sample)
        with add2.enabled(device):
            actual = outcome(op, sample)
    finally:
        torch.use_deterministic_algorithms(False)
    return isinstance(wanted, list) and isinstance(verified, list) and agree(actual, expected)


def compare(device, keep=lambda index, op: True, samples_each=None, fuses=False):
    """Returns the number of samples, the operators that differed, and the counts."""
    # The import freezes the flags of torch.backends, which other tests set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    rng, total, different = random.Random(0), 0, set()
    repeatable = torch.backends.cudnn.flags(enabled=True, deterministic=True)
    with support.taking(device), repeatable, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "add2")
        for index, op in enumerate(op_db):
            # Uninitialised memory differs anyway, and jiterator compiles for seconds.
            if not keep(index, op) or "empty" in op.name or "jiterator" in op.name:
                continue
            for dtype in (x for x in DTYPES if op.supports_dtype(x, device)):
                add2.disable(device)
                grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
                samples = list(op.sample_inputs(device, dtype, requires_grad=grad))
                samples = rng.sample(samples, min(len(samples), samples_each or len(samples)))
                samples += [x.noncontiguous() for x in samples[::2] if is_strided(x)]
                plainly = (lambda call: call) if fuses else None
                expected = [outcome(op, sample, plainly) for sample in samples]
                add2.enable(device)
                compiles = fuses or support.reduces(op.name)
                for _ in range(1 + compiles):  # At first torch runs the steps.
                    actual = [outcome(op, x, add2.fuse if fuses else None) for x in samples]
                add2.disable(device)
                total += len(samples)
                for sample, got, wanted in zip(samples, actual, expected, strict=True):
                    if not agree(got, wanted) and not is_torchs_own(op, sample, device, fuses):
                        different.add(f"{op.name} {dtype}")
    return total, different, add2.stats()


def is_strided(sample):
    tensors = filter(torch.is_tensor, tree_leaves((sample.input, sample.args, sample.kwargs)))
    return all(x.layout == torch.strided for x in tensors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shard", nargs=2, type=int, default=[0, 1], metavar=("INDEX", "COUNT"))
    parser.add_argument("--fuse", action="store_true")
    parser.add_argument("--samples", type=int, help="at most this many of each operator")
    parser.add_argument("--only", default="", help="a regular expression for the operators' names")
    options = parser.parse_args()
    mine, shards = options.shard

    def keep(index, op):
        return index % shards == mine and re.search(options.only, op.name)

    with support.recording_everything(inexact=options.fuse):
        total, different, counts = compare(options.device, keep, options.samples, options.fuse)
    taken = sum(x.taken for x in counts.values())
    print(f"{total} samples, {taken} calls taken, differences in: {sorted(different) or 'none'}")
    raise SystemExit(bool(different))
