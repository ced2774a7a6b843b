"""From a params dict to a finished run: check it, set up the logs and the nodes, and start a session."""

import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from csrun.engine.nodes import joined
from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.results.model_dir import ModelDir
from csrun.state.metrics import collect_metrics
from csrun.state.run_context import running
from csrun.state.summaries import summaries_to
from csrun.training import checkpoints
from csrun.training.builder import Builder
from csrun.training.claim import claimed
from csrun.training.config import CheckedParams, check_params
from csrun.training.console import logging_to_file, logging_to_stdout
from csrun.training.devices import Target
from csrun.training.exits import on_sigterm, terminate
from csrun.training.followers import follow_first_node, follow_main_rank
from csrun.training.ranks import ranks_joined
from csrun.training.reporter import Reporter
from csrun.training.run_config import RunConfig
from csrun.training.session import Session
from csrun.training.submit import still_idle
from csrun.training.user_code import UserCode

log = logging.getLogger(__name__)


def run_params(params: Mapping[str, Any], code: UserCode, own_keys: Collection[str] = ()) -> None:
    config_class = code.config_class or getattr(code.model_fn, "config_class", None)
    checked = check_params(params, config_class, own_keys)
    run = checked.config.runconfig
    _refuse_unmounted_outputs(run)
    target = Target.choose(checked)
    job = target.job
    if not (target.is_main or target.spans_nodes or target.spans_ranks):
        return
    if target.seat and target.device == "GPU":
        torch.cuda.set_device(target.seat.local_rank)
    only_compiles, follows = run.validate_only or run.compile_only, not target.is_main
    with ExitStack() as stack:
        stack.enter_context(on_sigterm(terminate))
        nodes = None
        if target.spans_nodes:
            nodes = stack.enter_context(joined(job.node or 0, job.nodes or 1, *job.head_address))
        stack.enter_context(logging_to_stdout("ERROR" if follows else run.logging))
        sources = [] if only_compiles or follows else _open_model_dir(run, stack)
        if leaves_results := not (run.only_checks or follows):
            stack.enter_context(logging_to_file(ModelDir(run.model_dir).log(run.mode)))
        ranks = None
        if target.seat and target.spans_ranks:
            ranks = stack.enter_context(ranks_joined(target.seat, run, target.device))
            log.info("Training in %d processes, each with batches of batch_size.", ranks.count)
        stack.enter_context(running(target.device == "CSX", target.autocast, is_main=not (ranks and follows)))
        reporter = Reporter(run, target.device, stack.enter_context(collect_metrics()))
        stack.enter_context(summaries_to(reporter.summaries.__setitem__))
        if leaves_results:
            stack.enter_context(reporter.report.keeping())

        _explain_settings(checked, target)
        builder = Builder(checked, code, target, reporter.metrics, nodes, ranks)
        if only_compiles:
            builder.compile()
        elif follows and ranks:
            follow_main_rank(ranks, builder, target, reporter)
        elif follows and nodes:
            follow_first_node(nodes, builder, target, reporter)
        else:
            Session(builder, target, reporter, ranks).execute(sources)


def _open_model_dir(run: RunConfig, stack: ExitStack) -> list[Path]:
    """Return the checkpoints to start from. A run that is refused here has written nothing."""
    checkpoints.check_checkpoint_path(run)
    if run.trains and not run.check_parity:
        stack.enter_context(claimed(model_dir := ModelDir(run.model_dir)))
        model_dir.clear_leftovers()
    return checkpoints.find_checkpoints(run)


def _explain_settings(checked: CheckedParams, target: Target) -> None:
    idle_keys = still_idle([key for key in checked.idle_keys if key not in target.keys_in_use()])
    if checked.config.runconfig.max_restarts and (target.device != "CSX" or target.spans_nodes):
        idle_keys.append("runconfig.max_restarts")
    if idle_keys:
        log.info("These settings have no effect here: %s.", ", ".join(idle_keys))
    if target.autocast is torch.float16:
        reason = "as the params ask" if target.has_bfloat16 else "as this GPU has no bfloat16"
        log.info("Mixed precision uses float16 with loss scaling, %s.", reason)
    elif checked.config.model.mixed_precision and not target.has_bfloat16:
        log.info("mixed_precision is set, but this processor has no bfloat16, so float32 is used.")


def _refuse_unmounted_outputs(run: RunConfig) -> None:
    """A container's own /tmp and home can be written, but they end with the job."""
    for key in ("model_dir", "compile_dir", "summary_dir", "store_dir"):
        if (folder := getattr(run, key)) and (hint := mount_hint(folder)):
            raise UserError(
                f"{key} is {folder}, where the results would be lost when the job ends.{hint} "
                "The folder must exist before the job starts."
            )
