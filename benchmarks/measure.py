"""Measure one workload. The contenders alternate, so that drift in the machine's speed touches them alike."""

import shutil
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import contenders
from benchmarks.job import Job
from benchmarks.results import Result, describe_machine
from benchmarks.workloads import WORKLOADS

FAST_SAMPLE_SECONDS = 0.05  # eager's peak is brief: it frees activations all through the backward pass
# A turn is at least one step. Where steps make the rounds this many times too long, there are fewer.
OVERRUN, MIN_ROUNDS = 2, 3


def in_turns(name: str, peers: Sequence[str], folder: Path, rounds: int, seconds: float) -> Result:
    """Every contender stays up, and trains for about `seconds` in each round."""
    workload = WORKLOADS[name]

    def warm_up(job: Job) -> None:
        job.run_to(workload.log_steps)  # compiles, and allocates the optimizer's state
        job.run_to(2 * workload.log_steps, FAST_SAMPLE_SECONDS)

    # The jobs are killed before the pool waits for its threads, which a failure would leave reading them.
    with ThreadPoolExecutor() as pool, ExitStack() as stack:

        def start(contender: str) -> Job:
            return stack.enter_context(Job(contenders.command(name, contender), folder))

        csrun = start("csrun")
        warm_up(csrun)  # alone, since its compile is timed and its planner times kernels
        jobs = {peer: start(peer) for peer in peers}
        list(pool.map(warm_up, jobs.values()))
        jobs = {"csrun": csrun, **jobs}

        rates: dict[str, list[float]] = {contender: [] for contender in jobs}
        deadline = time.monotonic() + rounds * len(jobs) * seconds * OVERRUN
        for number in range(rounds):
            if number >= MIN_ROUNDS and time.monotonic() > deadline:
                break
            for contender in _order(list(jobs), number):
                rates[contender].append(workload.batch_size * jobs[contender].take_turn(seconds))
            _show_round(name, rates)
        if not workload.own_loop:
            csrun.terminate()  # it then writes performance.json
    peak_bytes = {contender: job.peak_bytes for contender, job in jobs.items()}
    if workload.own_loop:
        return Result(describe_machine(), rates, peak_bytes)
    return _result(folder, rates, peak_bytes, training_rate=median(rates["csrun"]))


def whole_commands(name: str, peers: Sequence[str], folder: Path, rounds: int) -> Result:
    """Every contender runs from start to end in each round, with an empty compile cache."""
    workload = WORKLOADS[name]
    rates: dict[str, list[float]] = {contender: [] for contender in ("csrun", *peers)}
    peak_bytes = dict.fromkeys(rates, 0)
    for number in range(rounds):
        for contender in _order(list(rates), number):
            shutil.rmtree(folder / contender, ignore_errors=True)
            start = time.perf_counter()
            with Job(contenders.command(name, contender), folder) as job:
                job.wait()
            rates[contender].append(workload.batch_size * job.step / (time.perf_counter() - start))
            peak_bytes[contender] = max(peak_bytes[contender], job.peak_bytes)
        _show_round(name, rates)
    return _result(folder, rates, peak_bytes, contenders.csrun_performance(folder)["samples_per_sec"])


def _order(names: list[str], round_number: int) -> list[str]:
    """Every other round goes backwards, so that a steady drift favours nobody."""
    return names[::-1] if round_number % 2 else names


def _show_round(name: str, rates: dict[str, list[float]]) -> None:
    latest = ", ".join(f"{contender} {rounds[-1]:,.2f}" for contender, rounds in rates.items())
    print(f"{name}, round {len(rates['csrun'])}: {latest} samples/s", file=sys.stderr)


def _result(
    folder: Path, rates: dict[str, list[float]], peak_bytes: dict[str, int], training_rate: float
) -> Result:
    performance = contenders.csrun_performance(folder)
    return Result(
        machine=describe_machine(),
        rates=rates,
        peak_bytes=peak_bytes,
        compile_seconds=performance["compile_time"],
        prediction_error=performance["est_samples_per_sec"] / training_rate - 1,
        skipped_token_share=performance.get("skipped_token_share"),
    )
