"""FSDP2 on CPU processes, with a NaN on one rank that every rank skips.

torchrun --nproc-per-node 2 examples/sharded.py
"""

import os

import digits
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradrail


def main() -> None:
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(digits.network(seed=0), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0))
    handle = gradrail.attach(optimizer, tx)

    for step, (images, labels) in enumerate(digits.batches(100, seed=rank, nans=0, spikes=0.02)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        if step == 10 and rank == 0:
            model[0].weight.grad.to_local()[0, 0] = torch.nan
        optimizer.step()

    metrics = handle.metrics()
    skipped, norm = metrics["skip_nonfinite/skipped_steps"], metrics["clip_by_global_norm/norm"]
    summary = f"skipped {skipped}, last norm {norm:.6f}, accuracy {digits.accuracy(model):.1%}"
    print(f"rank {rank}: {summary}\n", end="", flush=True)  # in one write, to keep the line whole
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # A device mesh keeps gloo's threads alive after `destroy_process_group`, and torch aborts if
    # one of them frees a tensor while Python shuts down. So the process ends without that shutdown.
    os._exit(0)
