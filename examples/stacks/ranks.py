"""Several ranks. After the folder comes one of `ddp`, `fsdp`, `tensor`, `1f1b` and `interleaved`.

torchrun --standalone --nproc-per-node 2 -m ebbtide run --budget SIZE ranks.py OUTPUT_FOLDER ddp
"""

import sys

import common
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh, parallel


def pipeline(model: torch.nn.Sequential, chunks: int) -> None:
    count = chunks * ranks
    size = len(model) // count
    stages = [
        pipelining.PipelineStage(model[i * size : (i + 1) * size], i, count, torch.device("cpu"))
        for i in range(rank, count, ranks)
    ]
    loss = torch.nn.functional.mse_loss
    if chunks == 1:
        schedule = pipelining.Schedule1F1B(stages[0], 4, loss)
    else:
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        x = torch.randn(4 * 4096, common.WIDTH)
        schedule.step(*([x] if rank == 0 else []), target=x.sin() if rank == ranks - 1 else None)
        optimizer.step()


dist.init_process_group("gloo")
rank, ranks, kind = dist.get_rank(), dist.get_world_size(), sys.argv[2]
mesh = init_device_mesh("cpu", (ranks,))
if kind == "ddp":
    model = common.blocks(10)
    common.train(torch.nn.parallel.DistributedDataParallel(model), seed=rank)
elif kind == "fsdp":
    model = common.blocks(10)
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    common.train(model, seed=rank)
elif kind == "tensor":
    model = common.blocks(20)
    plan = {"*.up": parallel.ColwiseParallel(), "*.down": parallel.RowwiseParallel()}
    common.train(parallel.parallelize_module(model, mesh, plan))
else:
    model = common.blocks(32)
    pipeline(model, chunks={"1f1b": 1, "interleaved": 2}[kind])
common.save([each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()])
dist.destroy_process_group()
