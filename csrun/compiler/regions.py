"""Divides a graph into regions, which the planner then groups into pipeline stages.

A region is one call of a layer that has weights, plus the weight-free ops that follow it.
"""

from collections import Counter, defaultdict

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase
from csrun.compiler.ir.op_costs import count_flops, match_kernel
from csrun.plan.plan import Region

MAX_CALLS_PER_LAYER = 16  # calls that start a region; an unrolled loop may call one layer hundreds of times


def find_regions(graph: Graph, batch_size: int, state_copies: int) -> tuple[Region, ...]:
    """Set `op.region` on every op, and return each region's costs.

    `state_copies` is the number of weight-sized tensors that the optimizer keeps for a weight.
    """
    activations = graph.activations()
    names = _assign_regions(graph, activations)
    ops: dict[int, list[Op]] = defaultdict(list)
    first_reader: dict[Buffer, int] = {}
    last_forward_reader: dict[Buffer, int] = {}
    saved: set[Buffer] = set()
    for op in graph.ops:
        ops[op.region].append(op)
        for buffer in op.inputs:
            first_reader.setdefault(buffer, op.region)
        if op.phase is Phase.FORWARD:
            last_forward_reader |= dict.fromkeys(op.inputs, op.region)
        else:
            saved.update(op.inputs)
    parameters, state_bytes = Counter[int](), Counter[int]()
    for name, view in graph.parameters.items():
        region = first_reader.get(view.buffer, 0)
        copies = 2 + state_copies if name in graph.gradients else 1
        parameters[region] += view.size
        state_bytes[region] += view.size * view.dtype.itemsize * copies

    def describe(index: int, name: str) -> Region:
        forward = [op for op in ops[index] if op.phase is Phase.FORWARD and op.result in activations]
        produced = [buffer for op in forward for buffer in op.outputs]
        saved_bytes = sum(b.nbytes for b in produced if b in saved)
        held_bytes = max([saved_bytes, *(b.nbytes for b in produced)])
        sent_bytes = sum(b.nbytes for b in produced if last_forward_reader.get(b, index) > index)
        return Region(
            name=name,
            kernels=tuple(dict.fromkeys(map(match_kernel, forward))),
            parameters=parameters[index],
            flops=sum(map(count_flops, ops[index])) / batch_size,
            state_bytes=state_bytes[index],
            activation_bytes=held_bytes // batch_size,
            output_bytes=sent_bytes // batch_size,
        )

    return tuple(describe(index, name) for index, name in enumerate(names))


def _assign_regions(graph: Graph, activations: set[Buffer]) -> list[str]:
    """Return the regions' names. Regions run in order in the forward pass, and in reverse in the backward."""
    names = _assign_forward_regions(graph, activations)
    region = len(names) - 1
    for op in graph.ops:
        if op.phase is Phase.BACKWARD:
            if op.forward and op.result in activations:
                region = min(region, op.forward.region)
            op.region = region
    return _merge_around_unknown_shapes(graph, activations, names)


def _assign_forward_regions(graph: Graph, activations: set[Buffer]) -> list[str]:
    parameters = set(graph.inputs_of(InputKind.PARAMETER))
    matrices = {view.buffer for view in graph.parameters.values() if view.rank > 1}
    weights = graph.from_weights() - activations
    names: list[str] = []
    calls: Counter[str] = Counter()
    call, unassigned, seen, has_matrix = None, [], set[Buffer](), False
    for op in (op for op in graph.ops if op.phase is Phase.FORWARD):
        unassigned.append(op)  # an op that yields no activation joins the region of the next op that does
        if op.result not in activations:
            continue
        read = {buffer for earlier in unassigned for buffer in earlier.inputs} & parameters
        new_matrix = bool((read & matrices) - seen)
        layer = op.origin.layer
        is_new_call = op.origin.call != call and calls[layer] < MAX_CALLS_PER_LAYER
        if not weights.isdisjoint(op.inputs) and (is_new_call or (new_matrix and has_matrix)):
            calls[layer] += 1
            names.append(layer if calls[layer] == 1 else f"{layer} #{calls[layer]}")
            call, has_matrix = op.origin.call, False
        seen |= read
        has_matrix |= new_matrix
        for earlier in unassigned:
            earlier.region = max(len(names) - 1, 0)
        unassigned = []
    for earlier in unassigned:
        earlier.region = max(len(names) - 1, 0)
    return names or ["model"]


def _merge_around_unknown_shapes(graph: Graph, activations: set[Buffer], names: list[str]) -> list[str]:
    """Merge the regions that a data-dependent shape would cross, since stages exchange only fixed shapes."""
    produced_in = {
        b: op.region for op in graph.ops for b in op.outputs if b in activations and not b.whole.is_static
    }
    merged: set[int] = set()
    for op in graph.ops:
        for first, last in (sorted((produced_in[b], op.region)) for b in op.inputs if b in produced_in):
            merged.update(range(first + 1, last + 1))
    kept = [index for index in range(len(names)) if index not in merged]
    if merged:
        for op in graph.ops:
            op.region = sum(index <= op.region for index in kept) - 1
    return [names[index] for index in kept]
