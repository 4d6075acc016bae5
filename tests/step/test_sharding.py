"""The network shards under FSDP2 as it is, on two real processes."""

import pytest
import torch
import torch.distributed as dist
from tiny import assert_same, loss_and_gradients, make_corpus, make_step

from snugtune.data.packing import Batch
from snugtune.spec.setup import Setup

SHAPES = [(9, 2), (3, 40), (14, 7), (5, 5)]
CASES = [(family, method) for family in ("flan-t5", "llama3") for method in ("lora", "full")]
SETUP = Setup(checkpointed_layers=1, loss_chunk=8)


def run_rank(rank, folders, meeting, results):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=2)
    mesh, found = init_device_mesh("cpu", (2,)), {}
    for family, method in CASES:
        network = make_step(folders[family], SETUP, method=method).network
        for module in (*network.layers(), network):
            fully_shard(module, mesh=mesh)
        assert all(each.to_local().numel() < each.numel() for each in network.parameters())
        corpus = make_corpus(SHAPES, family == "flan-t5")
        loss = network(Batch.of(corpus, [rank, rank + 2])) / int(corpus.sizes[:, 2].sum())
        # FSDP averages over ranks, and the loss is already a share of the whole step's.
        (2 * loss).backward()
        dist.all_reduce(total := loss.detach())
        trained = {name: each for name, each in network.named_parameters() if each.requires_grad}
        found[family, method] = (
            total.item(),
            {name: each.grad.full_tensor() for name, each in trained.items()},
        )
    if rank == 0:
        torch.save(found, results)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this build of torch has no distributed package")
def test_two_ranks_give_the_gradients_of_one(tiny_model, tmp_path, monkeypatch, request):
    folders = {family: tiny_model(family) for family, _ in CASES}
    monkeypatch.syspath_prepend(request.config.rootpath)
    torch.multiprocessing.spawn(run_rank, (folders, tmp_path / "meeting", tmp_path / "results"), nprocs=2)
    sharded = torch.load(tmp_path / "results")
    for family, method in CASES:
        step, gradients = make_step(folders[family], SETUP, method=method), {}
        for name, each in step.network.named_parameters():
            if each.requires_grad:
                each.register_post_accumulate_grad_hook(
                    lambda each, name=name, into=gradients: into.update({name: each.grad})
                )
        loss, _ = loss_and_gradients(step, make_corpus(SHAPES, family == "flan-t5"))
        assert_same(sharded[family, method], (loss, gradients))
