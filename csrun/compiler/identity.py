"""What tells one compile from another, and one set of programs from another."""

import json
from dataclasses import replace

import torch

from csrun.compiler import cache
from csrun.compiler.codegen.partition import StagePart
from csrun.compiler.ir.graph import Graph, InputKind
from csrun.compiler.ir.listing import listing
from csrun.compiler.request import CompileRequest
from csrun.compiler.tracing.trace import Trace
from csrun.data.batch_layout import Layout, describe
from csrun.model_api.host_calls import HostCalls
from csrun.plan.plan import Plan
from csrun.runtime.ops.basic import storage
from csrun.system import host

Fingerprint = tuple[int, int, HostCalls]


def graph_key(traced: Trace) -> int:
    contents = (storage(tensor).view(torch.uint8).numpy().tobytes() for tensor in traced.constants.values())
    return cache.digest(listing(traced.graph), *contents)


def fingerprint(traced: Trace) -> Fingerprint:
    """Equal for traces that give the same programs and host calls. It holds only within one process."""
    numbers = {op: number for number, op in enumerate(traced.graph.ops)}
    links = tuple((op.origin, op.phase, op.forward and numbers.get(op.forward)) for op in numbers)
    return graph_key(traced), hash(links), traced.host_calls


def program_key(graph: int, plan: Plan) -> int:
    """Another job may plan a damaged cache afresh, and its programs must never be taken for this plan's."""
    on_every_node = replace(Plan.from_record(plan.to_record()), generated_code=False)
    return cache.digest(str(graph), json.dumps(on_every_node.to_record(), sort_keys=True))


def sharing_key(graph: Graph, parts: list[StagePart]) -> int:
    """Equal for programs in which each stage reads and changes the same weights and buffers."""
    names = {b: str(graph.sources[b].key) for b in graph.inputs_of(InputKind.PARAMETER, InputKind.BUFFER)}
    uses = []
    for part in parts:
        read = {buffer for op in part.all_ops for buffer in op.inputs}.union(part.results) & names.keys()
        uses += [sorted(map(names.__getitem__, buffers)) for buffers in (read, part.writes)]
        uses.append(sorted(part.gradients))
    return cache.digest(json.dumps(uses))


def plan_inputs(
    graph: int, layout: Layout, request: CompileRequest, *, generates_code: bool
) -> dict[str, str]:
    """All that must stay the same for a checkpoint's plan to be kept.

    Checkpoints hold a digest of this, so a change to a name, a text or their order discards their plans.
    """
    settings = request.settings
    usual = {
        "mode": request.mode,
        "graph": str(graph),
        "batch": describe(layout),
        "precision": str(request.autocast or torch.float32),
        "optimizer": type(request.optimizer).__name__ if request.optimizer else "none",
        "num_stages": str(settings.num_stages),
        "micro_batch_size": str(settings.micro_batch_size),
        "generated code": str(generates_code),
        "fabric": settings.fabric,
        "instruction set": host.instruction_set(),
        "torch": torch.__version__,
    }
    unusual = {
        "execution_strategy": settings.strategy == "weight_streaming" and "weight_streaming",
        "systems": settings.num_systems > 1 and f"{settings.num_systems} on {settings.num_nodes} node(s)",
        "multireplica": settings.multireplica and "True",
        "skip_dead_tokens": not settings.skip_dead_tokens and "False",
    }
    return usual | {name: text for name, text in unusual.items() if text}
