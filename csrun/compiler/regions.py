"""Divides a graph into regions: one for each layer with weights, and the work that follows it."""

from collections import Counter, defaultdict

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase
from csrun.compiler.ir.op_costs import count_flops, match_kernel
from csrun.plan.plan import Region

MAX_CALLS_PER_LAYER = 16  # that open a region; an unrolled loop calls one layer hundreds of times


def assign_regions(graph: Graph) -> list[str]:
    """Set each op's region and return the regions' names. Regions rise forward and fall backward."""
    flowing = graph.flowing()
    names = _open_regions(graph, flowing)
    region = len(names) - 1
    for op in graph.ops:
        if op.phase is Phase.BACKWARD:
            if op.forward and op.result in flowing:
                region = min(region, op.forward.region)
            op.region = region
    return _merge_around_unknown_shapes(graph, flowing, names)


def _open_regions(graph: Graph, flowing: set[Buffer]) -> list[str]:
    parameters = set(graph.inputs_of(InputKind.PARAMETER))
    matrices = {view.buffer for view in graph.parameters.values() if view.rank > 1}
    weights = graph.from_weights() - flowing
    names: list[str] = []
    calls: Counter[str] = Counter()
    call, waiting, seen, has_matrix = None, [], set[Buffer](), False
    for op in (op for op in graph.ops if op.phase is Phase.FORWARD):
        waiting.append(op)  # work on weights alone goes with the op that uses it
        if op.result not in flowing:
            continue
        read = {buffer for earlier in waiting for buffer in earlier.inputs} & parameters
        new_matrix = bool((read & matrices) - seen)
        layer = op.origin.layer
        is_new_call = op.origin.call != call and calls[layer] < MAX_CALLS_PER_LAYER
        if not weights.isdisjoint(op.inputs) and (is_new_call or (new_matrix and has_matrix)):
            calls[layer] += 1
            names.append(layer if calls[layer] == 1 else f"{layer} #{calls[layer]}")
            call, has_matrix = op.origin.call, False
        seen |= read
        has_matrix |= new_matrix
        for earlier in waiting:
            earlier.region = max(len(names) - 1, 0)
        waiting = []
    for earlier in waiting:
        earlier.region = max(len(names) - 1, 0)
    return names or ["model"]


def _merge_around_unknown_shapes(graph: Graph, flowing: set[Buffer], names: list[str]) -> list[str]:
    """A stream carries fixed shapes, so a tensor whose shape depends on values stays in one region."""
    made_in = {b: op.region for op in graph.ops for b in op.outputs if b in flowing and not b.whole.is_static}
    joined: set[int] = set()
    for op in graph.ops:
        for first, last in (sorted((made_in[b], op.region)) for b in op.inputs if b in made_in):
            joined.update(range(first + 1, last + 1))
    kept = [index for index in range(len(names)) if index not in joined]
    if joined:
        for op in graph.ops:
            op.region = sum(index <= op.region for index in kept) - 1
    return [names[index] for index in kept]


def describe_regions(
    graph: Graph, names: list[str], batch_size: int, state_copies: float
) -> tuple[Region, ...]:
    """`state_copies` is how many tensors of its size the optimizer keeps for a trained weight."""
    flowing = graph.flowing()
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
    weights: dict[int, list[tuple[int, float]]] = defaultdict(list)
    for name, view in graph.parameters.items():
        copies = 2 + state_copies if name in graph.gradients else 1
        weights[first_reader.get(view.buffer, 0)].append(
            (view.size, view.size * view.dtype.itemsize * copies)
        )

    def describe(index: int, name: str) -> Region:
        forward = [op for op in ops[index] if op.phase is Phase.FORWARD and op.result in flowing]
        made = [buffer for op in forward for buffer in op.outputs]
        held = max([sum(b.nbytes for b in made if b in saved), *(buffer.nbytes for buffer in made)])
        sent = sum(b.nbytes for b in made if last_forward_reader.get(b, index) > index)
        return Region(
            name=name,
            kernels=tuple(dict.fromkeys(map(match_kernel, forward))),
            parameters=sum(size for size, _ in weights[index]),
            flops=sum(map(count_flops, ops[index])) / batch_size,
            state_bytes=round(sum(nbytes for _, nbytes in weights[index])),
            activation_bytes=held // batch_size,
            output_bytes=sent // batch_size,
        )

    return tuple(describe(index, name) for index, name in enumerate(names))
