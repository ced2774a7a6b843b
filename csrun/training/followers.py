"""The processes of a job that only take steps, as they are told. Another one reports and saves."""

import threading
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from csrun.engine.nodes import Nodes
from csrun.state.training_state import TrainingState
from csrun.training.builder import Builder
from csrun.training.data_parallel import DataParallelExecutor
from csrun.training.devices import Target
from csrun.training.exits import on_sigterm
from csrun.training.ranks import Ranks
from csrun.training.reporter import Reporter


def follow_first_node(nodes: Nodes, builder: Builder, target: Target, reporter: Reporter) -> None:
    """Until it ends the job, which a SIGTERM here asks it to do."""
    with on_sigterm(partial(nodes.tell, stop=True)):
        workload, _ = builder.training_workload(_state_told(nodes.hear(), builder))
        plan = nodes.hear()["plan"]
        with closing(target.executor(workload, builder.systems, node_plan=plan)) as executor:
            while True:
                for _ in executor.run(range(*nodes.hear()["steps"])):
                    reporter.forget_model_reports()


def follow_main_rank(ranks: Ranks, builder: Builder, target: Target, reporter: Reporter) -> None:
    """The same under torchrun."""
    terminated = threading.Event()
    with on_sigterm(terminated.set):
        state = _state_told(ranks.hear(), builder)
        workload, _ = builder.training_workload(state)
        with closing(DataParallelExecutor(workload, target.torch_device, state.scaler, ranks)) as executor:
            executor.follow(reporter.forget_model_reports, terminated.is_set)


def _state_told(start: dict[str, Any], builder: Builder) -> TrainingState:
    builder.seed = start["seed"]
    return builder.starting_state(start["checkpoint"] and Path(start["checkpoint"]))
