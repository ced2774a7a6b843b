"""What the log says of a plan, above all where it is not what the settings ask for."""

import logging

from csrun.compiler.request import PipelineSettings
from csrun.plan.plan import Plan

log = logging.getLogger(__name__)


def announce(plan: Plan, settings: PipelineSettings) -> None:
    if plan.overflow:
        log.info(f"{plan.overflow.reason} So weight streaming is used.")
    strategy = "Weight streaming" if plan.streams_weights else "Pipeline"
    systems = f" in each of {plan.num_systems} systems" if plan.num_systems > 1 else ""
    nodes = f" on {plan.num_nodes} nodes" if plan.num_nodes > 1 else ""
    log.info(
        f"{strategy}: {len(plan.regions)} region(s) on {plan.num_stages} stage(s){systems}{nodes}; "
        f"a batch of {plan.batch_size} runs "
        + (f"as {plan.num_micro_batches} micro-batches." if plan.num_micro_batches > 1 else "whole.")
    )
    _explain_split(plan, settings)
    if (share := plan.est_skipped_token_share) is not None:
        log.info(f"Skipping dead tokens saves {share:.0%} of the arithmetic in the first batches.")
    if plan.skip_obstacle:
        log.info(f"Not all padding can be skipped: {plan.skip_obstacle}.")
    if isinstance(settings.num_stages, int) and settings.num_stages > plan.num_stages:
        reason = "weight streaming has one" if plan.streams_weights else "a stage needs at least one region"
        log.info(f"num_stages is {settings.num_stages}, but {reason}.")
    if plan.recomputes and not plan.streams_weights:
        log.info("To fit in the job's memory, the backward pass computes activations again.")
    if settings.codegen and not plan.generated_code:
        log.info("No C++ compiler was found, so the stages run without generated code, more slowly.")


def _explain_split(plan: Plan, settings: PipelineSettings) -> None:
    parts, wanted = plan.num_micro_batches, settings.micro_batch_size
    size = plan.batch_size // parts
    if plan.num_systems < settings.num_systems:
        log.warning(
            f"The job runs on one system, not {settings.num_systems}, because the batch cannot be split "
            f"exactly: {plan.split_obstacle or 'it has one sample'}."
        )
    elif plan.split_obstacle and wanted != "auto":
        log.warning(f"micro_batch_size {wanted} would change the result: {plan.split_obstacle}.")
    elif plan.split_obstacle:
        log.info(f"The batch cannot be split exactly: {plan.split_obstacle}.")
    elif isinstance(wanted, int) and size < min(wanted, plan.batch_size):
        reason = "the batch" if plan.num_systems == 1 else "the batch among the systems"
        log.info(f"micro_batch_size {wanted} does not divide {reason}, so {size} is used.")
    if parts % plan.num_systems:
        log.warning(
            f"{plan.num_systems} systems cannot share {parts} micro-batches evenly, so some of them wait. "
            f"Make the batch size a multiple of {plan.num_systems}."
        )
