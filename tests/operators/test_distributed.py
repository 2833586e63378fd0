"""DTensor, DDP and FSDP, on two gloo ranks."""

import contextlib
import sys

import pytest
import torch
import torch.distributed as dist

import add2
from support import taking
from tables import OPERATORS


def operators_keep_the_sharding(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    for op in OPERATORS:
        whole = [torch.randn(5, 4) for _ in range(op.arity)]
        for placement in (Shard(0), Shard(1)):
            result = op.function(*(distribute_tensor(x, mesh, [placement]) for x in whole))
            assert result.placements == (placement,)
            torch.testing.assert_close(result.full_tensor(), op.reference(*whole))


def lists_keep_the_sharding(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    # With equal placements our kernels run on the shards; otherwise torch redistributes.
    for placement in (Shard(0), Replicate()):
        whole, steps = (
            [torch.randn(5, 4), torch.randn(3)],
            [torch.randn(5, 4).bfloat16(), torch.randn(3)],
        )
        tensors = [distribute_tensor(x.clone(), mesh, [Shard(0)]) for x in whole]
        others = [distribute_tensor(x, mesh, [placement]) for x in steps]
        for targets, sources in ((tensors, others), (whole, steps)):
            add2.foreach_add_(targets, sources, alpha=2)
            add2.foreach_lerp_(targets, sources, 0.25)
            add2.add_(targets[0], sources[0])
        assert [(x.placements, x._version) for x in tensors] == [((Shard(0),), 3), ((Shard(0),), 2)]
        torch.testing.assert_close([x.full_tensor() for x in tensors], whole)


def weights_after_training(wrap, context):
    torch.manual_seed(0)
    model = wrap(torch.nn.TransformerEncoderLayer(16, 2, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(dist.get_rank())
    with context:
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(3, 2, 16))[..., 0].sum().backward()
            optimizer.step()
    return list(model.parameters())


def one_rank(rank, rendezvous):
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = dist.init_device_mesh("cpu", (2,))
    operators_keep_the_sharding(mesh)
    lists_keep_the_sharding(mesh)
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        expected = weights_after_training(wrap, contextlib.nullcontext())
        assert all(map(torch.equal, weights_after_training(wrap, taking("cpu")), expected))
        assert all(add2.stats()[name].taken for name in ("add", "mul", "copy"))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # A fork server's children do not finalise Python, during which gloo's threads can abort them.
    ranks = torch.multiprocessing.start_processes(
        one_rank, ((tmp_path / "store").as_uri(),), nprocs=2, join=False, start_method="forkserver"
    )
    while not ranks.join():
        pass
    assert [process.exitcode for process in ranks.processes] == [0, 0]
