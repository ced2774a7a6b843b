"""Print the float32 FLOP/s of the best matrix product that torch has here, with a process on each core."""

import multiprocessing
import os
import sys
import time

import torch

ROWS, INNER, COLUMNS = 1024, 768, 3072


def flops_per_sec(use_onednn: bool, seconds: float) -> float:
    torch.set_num_threads(1)
    rows, weight = torch.randn(ROWS, INNER), torch.randn(COLUMNS, INNER)

    def multiply() -> torch.Tensor:
        if use_onednn:
            return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
        return torch.nn.functional.linear(rows, weight)

    multiply()
    products, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        multiply()
        products += 1
    return 2 * ROWS * INNER * COLUMNS * products / elapsed


def main(seconds: float) -> None:
    cores = len(os.sched_getaffinity(0))
    choices = {False, torch.backends.mkldnn.is_available()}
    with multiprocessing.get_context("fork").Pool(cores) as pool:  # forked, so that all start together
        print(max(sum(pool.starmap(flops_per_sec, [(choice, seconds)] * cores, 1)) for choice in choices))


if __name__ == "__main__":
    main(float(sys.argv[1]))
