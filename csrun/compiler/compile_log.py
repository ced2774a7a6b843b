"""What a compile tells the user: its log file, and the console's summary of the plan."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from csrun.compiler.cache import writing_to
from csrun.compiler.ir.graph import Graph
from csrun.compiler.ir.listing import listing
from csrun.compiler.request import PipelineSettings
from csrun.errors import UserError
from csrun.plan.plan import Plan

log = logging.getLogger(__name__)

LOG_FILE = "xla_service.log"


class CompileLog:
    """Collects timestamped notes, and writes them to LOG_FILE together with a listing of the graph."""

    def __init__(self, compile_dir: Path) -> None:
        self._compile_dir = compile_dir
        self._notes: deque[str] = deque(maxlen=100)  # bounded, because every new batch shape adds notes

    def note(self, text: str) -> None:
        self._notes.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")

    def write(self, folder: Path, graph: Graph | None = None) -> Path:
        lines = [*self._notes, "", listing(graph)] if graph else [*self._notes]
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / LOG_FILE).write_text("\n".join([*lines, ""]), encoding="utf-8")
        return folder / LOG_FILE

    @contextmanager
    def written_on_failure(self) -> Iterator[None]:
        """Write the log if the block raises a UserError, and add the log's path to the message."""
        try:
            yield
        except UserError as error:
            self.note(f"failed: {error}")
            try:
                path = self.write(self._compile_dir / "cs_failed")
            except UserError:
                raise error from None
            error.args = (f"{error}\nThe compile's log is {path}",)
            raise error from None


def log_plan(plan: Plan, settings: PipelineSettings) -> None:
    """Log a summary of the plan, and the reason wherever it differs from what the settings ask for."""
    if plan.overflow:
        log.info(f"{plan.overflow.reason} So weight streaming is used.")
    strategy = "Weight streaming" if plan.streams_weights else "Pipeline"
    systems = f" in each of {plan.num_systems} systems" if plan.num_systems > 1 else ""
    nodes = f" on {plan.num_nodes} nodes" if plan.num_nodes > 1 else ""
    split = f"as {plan.num_micro_batches} micro-batches" if plan.num_micro_batches > 1 else "whole"
    log.info(
        f"{strategy}: {len(plan.regions)} region(s) on {plan.num_stages} stage(s){systems}{nodes}; "
        f"a batch of {plan.batch_size} runs {split}."
    )
    _log_split(plan, settings)
    if (fraction := plan.est_skipped_token_share) is not None:
        log.info(f"Skipping dead tokens saves {fraction:.0%} of the arithmetic in the first batches.")
    if plan.skip_obstacle:
        log.info(f"Not all padding can be skipped: {plan.skip_obstacle}.")
    if isinstance(settings.num_stages, int) and settings.num_stages > plan.num_stages:
        reason = "weight streaming has one" if plan.streams_weights else "a stage needs at least one region"
        log.info(f"num_stages is {settings.num_stages}, but {reason}.")
    if plan.recomputes and not plan.streams_weights:
        log.info("To fit in the job's memory, the backward pass computes activations again.")
    if settings.codegen and not plan.generated_code:
        log.info("No C++ compiler was found, so the stages run without generated code, more slowly.")


def _log_split(plan: Plan, settings: PipelineSettings) -> None:
    wanted, size = settings.micro_batch_size, plan.batch_size // plan.num_micro_batches
    if plan.num_systems < settings.num_systems:
        log.warning(
            f"The job runs on one system, not {settings.num_systems}, because the batch cannot be split "
            f"exactly: {plan.split_obstacle or 'it has one sample'}."
        )
    elif plan.split_obstacle and wanted != "auto":
        log.warning(
            f"micro_batch_size {wanted} {plan.effect_of_splitting}, so it is not used: {plan.split_obstacle}."
        )
    elif plan.split_obstacle:
        log.info(f"The batch cannot be split exactly: {plan.split_obstacle}.")
    elif isinstance(wanted, int) and size < min(wanted, plan.batch_size):
        reason = "the batch" if plan.num_systems == 1 else "the batch among the systems"
        log.info(f"micro_batch_size {wanted} does not divide {reason}, so {size} is used.")
    if plan.num_micro_batches % plan.num_systems:
        log.warning(
            f"{plan.num_systems} systems cannot share {plan.num_micro_batches} micro-batches evenly, "
            f"so some of them wait. Make the batch size a multiple of {plan.num_systems}."
        )
