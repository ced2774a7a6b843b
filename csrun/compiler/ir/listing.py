"""Prints a graph as text, for the compile log and the cache key.

The text has no file paths or memory addresses, so it is the same on every machine. Checkpoints store a digest
of it, so any change to the format discards their plans.
"""

from typing import Any

from csrun.compiler.ir.buffers import Buffer, Symbolic, View
from csrun.compiler.ir.graph import Graph


def listing(graph: Graph) -> str:
    names = {buffer: f"{source.kind.value}[{source.key!r}]" for buffer, source in graph.sources.items()}

    def show(value: Any) -> str:
        if isinstance(value, Buffer):
            kind = str(value.dtype).removeprefix("torch.")
            return f"{names[value]}: {kind}{show(value.shape)}/{show(value.strides)}"
        if isinstance(value, View):
            if value == value.buffer.whole and value.buffer not in graph.sources:
                return names[value.buffer]
            return f"{names[value.buffer]}{show(value.shape)}/{show(value.strides)}+{show(value.offset)}"
        if isinstance(value, Symbolic):
            return value.template.format(*(names[scalar] for scalar in value.scalars))
        if isinstance(value, list | tuple):
            return f"[{','.join(map(show, value))}]"
        return repr(value)

    lines = [show(buffer) for buffer in graph.sources]
    for number, op in enumerate(graph.ops):
        names |= {buffer: f"%{number}.{index}" for index, buffer in enumerate(op.outputs)}
        target = op.target if op.schema else op.name
        rng = "" if op.rng_id is None else f" draw {op.rng_id}"
        arguments = ", ".join(map(show, op.args.values()))
        lines.append(f"{show(op.results)} = {target}({arguments}){rng} in {op.origin.layer!r}")
    lines += [f"output {show(view)}" for view in graph.outputs]
    lines += [f"gradient {name!r} = {show(view)}" for name, view in graph.gradients.items()]
    lines += [f"write {names[old]} = {names[new]}" for old, new in graph.writes.items()]
    return "\n".join(lines)
