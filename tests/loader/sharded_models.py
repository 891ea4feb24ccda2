"""Run under torchrun: a model that a Loader has tried takes the same steps as one that it has not."""

import gc
import sys

import pytest
import torch
import torch.distributed as dist
from test_isolation import model_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import lm_dataloader as lmdl


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in getattr(model.base_model, "layers", ()):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def losses(wrap, tried):
    model = wrap(model_of("llama"))
    loader = lmdl.Loader(dataset, 1, model=model if tried else None)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=1), []
    for _ in range(3):
        loss = model(**loader.batch(0)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


dist.init_process_group("gloo")
dataset = lmdl.LMDataset(sys.argv[1], 32, mode="fit")
for wrap in (torch.nn.parallel.DistributedDataParallel, fsdp1, fsdp2):
    tried = losses(wrap, True)
    assert tried == losses(wrap, False) and tried[2] < tried[0], wrap
    with pytest.raises(ValueError, match="see each other"):
        lmdl.Loader(dataset, 1, model=wrap(model_of("bloom")))
gc.collect()  # gloo can hang if a model outlives its group.
dist.barrier()
dist.destroy_process_group()
