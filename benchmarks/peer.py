"""One process of a stock PyTorch contender. Rank 0 prints the samples per second.

A peer gets every advantage: one batch that stays in memory, and the best of several timed windows.
"""

import argparse
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import peer_models
from benchmarks.peer_models import PeerModel
from benchmarks.workloads import WORKLOADS, Workload

WINDOWS = 3

# The weights that this process updates, and a function that leaves their gradients in them.
Share = tuple[nn.Module, Callable[[], object]]


def data_parallel(model: PeerModel, rank: int, processes: int, compiled: bool) -> Share:
    network: nn.Module = model.layers
    if processes > 1:
        network = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    inputs, targets = (tensor.tensor_split(processes)[rank] for tensor in (model.inputs, model.targets))

    def forward() -> Tensor:
        return model.loss(network(inputs), targets)

    loss = torch.compile(forward) if compiled else forward
    return network, lambda: loss().backward()


def pipelined(model: PeerModel, rank: int, workload: Workload, compiled: bool) -> Share:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B  # only its user pays its memory

    cut = workload.first_stage_layers
    layers = model.layers[:cut] if rank == 0 else model.layers[cut:]
    if compiled:
        layers.compile()
    stage = PipelineStage(layers, stage_index=rank, num_stages=2, device=torch.device("cpu"))
    schedule = Schedule1F1B(stage, workload.micro_batches, loss_fn=model.loss)
    if rank == 0:
        return layers, lambda: schedule.step(model.inputs)
    return layers, lambda: schedule.step(target=model.targets)


def best_step_time(share: Share, model: PeerModel, seconds: float) -> float:
    network, backward = share
    optimizer = model.optimizer(network.parameters())

    def step_time(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - start) / steps

    step_time(1)  # compiles
    window = torch.tensor(max(1, round(seconds / WINDOWS / min(step_time(1), step_time(1)))))
    if dist.is_initialized():
        dist.broadcast(window, src=0)  # every process must take the same number of steps
    return min(step_time(int(window)) for _ in range(WINDOWS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rendezvous", help="a file:// address that the processes share")
    parser.add_argument("--pipelined", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    if options.processes > 1:
        dist.init_process_group("gloo", options.rendezvous, rank=options.rank, world_size=options.processes)
    workload = WORKLOADS[options.workload]
    model = getattr(peer_models, workload.peer_model)(workload.batch_size)
    if options.pipelined:
        share = pipelined(model, options.rank, workload, options.compiled)
    else:
        share = data_parallel(model, options.rank, options.processes, options.compiled)
    step_time = best_step_time(share, model, options.seconds)
    if options.rank == 0:
        print(workload.batch_size / step_time)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
