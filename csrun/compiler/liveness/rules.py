"""For each kind of op: where its results may be nonzero, and what it takes to compute a part of them.

A rule asks for its operands with `Facts.demand`, and leaves in `masks` what its kernel is told:

- `rows` and `columns` of the result that are wanted. A kernel may compute the others too, from garbage.
- `inner`, `queries` and `keys`: the terms of a sum. A kernel must leave the others out.
"""

import math
from dataclasses import replace

import torch

from csrun.compiler.ir.buffers import View, contiguous_strides
from csrun.compiler.ir.graph import Op, Phase
from csrun.compiler.ir.pieces import pieces_of
from csrun.compiler.liveness.facts import Facts
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.views import in_memory
from csrun.compiler.microbatching.rules import POINTWISE, SUM, Option, options
from csrun.runtime.ops import masked


class Rule:
    """For an op of which nothing is known. It needs all of its operands, and computes all of its results."""

    def __init__(self, op: Op, facts: Facts) -> None:
        self.op, self.facts = op, facts
        self.masks: dict[str, Mask] = {}

    def applies(self) -> bool:
        return True

    def nonzero(self) -> list[Mask]:
        """For each of the op's outputs. Those left out may be nonzero anywhere."""
        return []

    def compute(self, needs: list[Mask]) -> list[Mask]:
        """Returns where each output gets its true value. What else is needed is zero, and will be cleared."""
        for view in self.op.operands:
            self.facts.demand(view)
        return []

    def _attach_rows(self, live: Mask) -> None:
        """For an elementwise kernel, whose mask has length 1 along the axes on which it does not vary."""
        result = self.op.result
        if result.dtype.is_floating_point and len(result.shape) > 1 and result.shape[-1] > 1:
            rows = live.any(result.whole.innermost_axis)
            self.masks["rows"] = rows.any(*(a for a in range(1, len(rows.shape)) if not rows.varies(a)))


def _along(mask: Mask, axis: int) -> Mask:
    """A mask that does not tell this axis's indices apart is not worth its cost."""
    return mask if mask.varies(axis) else mask.ops.full(mask.shape, True)


def _flat(mask: Mask) -> Mask:
    return mask.reshape(mask.shape[0], math.prod(mask.shape[1:]))


def _from_the_end(dim: int, rank: int) -> int:
    return dim % rank - rank


class ShapeOnly(Rule):
    """`full_like` and its kin read no value."""

    def nonzero(self) -> list[Mask]:
        return [self.facts.full(self.op.result, self.op.args.get("fill_value") != 0)]

    def compute(self, needs: list[Mask]) -> list[Mask]:
        return []


class Pointwise(Rule):
    _ZERO_WITH_FIRST = frozenset(["_to_copy", "clone", "div", "dropout", "neg"])

    def applies(self) -> bool:
        return len(self.op.results) == 1

    def _operand(self, name: str) -> View | float:
        value = self.op.args[name]
        return value.expanded(self.op.result.shape) if isinstance(value, View) else value

    def _nonzero(self, name: str) -> Mask:
        facts, value = self.facts, self._operand(name)
        if not isinstance(value, View):
            return facts.full(self.op.result, value != 0)
        return facts.nonzero_factor(value) if self.op.name == "mul" else facts.nonzero(value)

    def choice(self) -> dict[str, Mask] | None:
        """For `where` and `masked_fill`, where each operand is taken, if the batch alone decides that."""
        names = {"where": ("condition", "self", "other"), "masked_fill": ("mask", "value", "self")}
        if self.op.name not in names:
            return None
        name, if_true, if_false = names[self.op.name]
        condition = self.op.args[name].expanded(self.op.result.shape)
        if not self.facts.is_given(condition):
            return None
        taken = self.facts.differs(condition)
        return {if_true: taken, if_false: ~taken}

    def nonzero(self) -> list[Mask]:
        name, first = self.op.name, next(iter(self.op.args))
        if choice := self.choice():
            one, other = (taken & self._nonzero(operand) for operand, taken in choice.items())
            return [one | other]
        if name == "mul":
            return [self._nonzero("self") & self._nonzero("other")]
        if name in ("add", "sub", "where"):
            return [self._nonzero("self") | self._nonzero("other")]
        if name == "masked_fill":
            return [self._nonzero("self") | self._nonzero("value")]
        if name in self._ZERO_WITH_FIRST or first.startswith("grad_out"):
            return [self._nonzero(first)]
        return []

    def compute(self, needs: list[Mask]) -> list[Mask]:
        op, facts, (live,) = self.op, self.facts, needs
        nonzero = facts.nonzero(op.result.whole)
        if len(op.result.shape) > 2 and op.result.shape[-1] > 1:  # it is cheaper to compute than to clear
            nonzero = nonzero.any(op.result.whole.innermost_axis)
        live &= nonzero
        choice = self.choice() or {}
        for name in op.args:
            view = self._operand(name)
            if isinstance(view, View) and not facts.is_in_setup(view):
                taken = live & choice[name] if name in choice else live
                facts.demand(view, taken & self._matters(name), read=taken)
        self._attach_rows(live)
        return [live]

    def _matters(self, name: str) -> Mask:
        """Elsewhere any finite value of the operand gives the same result."""
        op, facts, partner = self.op, self.facts, "other" if name == "self" else "self"
        if op.name == "mul":
            return self._nonzero(partner)
        if op.name == "add" and facts.visibles.get(op.result) is not None:
            own, bias = (facts.visible(op.args[key], op.result.shape) for key in (name, partner))
            if own is not None and bias is not None:
                return bias | ~own  # where both hide a score, the sum overflows to -inf
        return facts.full(op.result)


class RowWise(Rule):
    """An op that keeps some axes apart, as its splitting rule says. It runs on garbage in the dead rows."""

    _LINEAR = frozenset(["cumsum", "flip", "roll", "tril", "triu"])
    _SKIPPING = frozenset(["_log_softmax", "_log_softmax_backward_data", "_safe_softmax", "_softmax"])

    def __init__(self, op: Op, facts: Facts) -> None:
        super().__init__(op, facts)
        usable = {option.results[0]: option for option in options(op) if self._is_plain(option)}
        self._options = list(usable.values())
        self._lengths = tuple(op.result.shape[axis] for axis in usable)

    def _is_plain(self, option: Option) -> bool:
        if option.row_numbers is not None or SUM in option.results or not all(self.op.results):
            return False
        tensors = [*self.op.operands, *(result.whole for result in self.op.outputs)]
        pairs = zip(tensors, option.operands + option.results, strict=True)
        return len({t.shape[axis : axis + 1] for t, axis in pairs if axis is not None}) == 1

    def applies(self) -> bool:
        return bool(self._options) and self.op.rng_id is None

    def _strides(self, rank: int, axes: list[int | None]) -> tuple[int, ...]:
        """Of a tensor with the independent axes at `axes`, into a mask that has only those."""
        first, *own = contiguous_strides((self.facts.parts, *self._lengths))
        by_axis = dict(zip(axes, own, strict=True))
        return (first, *(by_axis.get(axis, 0) for axis in range(rank)))

    def _to_rows(self, mask: Mask, axes: list[int | None]) -> Mask:
        shape = (self.facts.parts, *self._lengths)
        return in_memory(mask, self._strides(len(mask.shape) - 1, axes), 0, math.prod(shape)).reshape(*shape)

    def _from_rows(self, rows: Mask, shape: tuple[int, ...], axes: list[int | None]) -> Mask:
        rows = rows.any(*(1 + index for index, axis in enumerate(axes) if axis is None)).expand(rows.shape)
        return rows.as_strided((self.facts.parts, *shape), self._strides(len(shape), axes))

    def _operand_axes(self, index: int) -> list[int | None]:
        return [option.operands[index] for option in self._options]

    def _result_axes(self, index: int) -> list[int | None]:
        return [option.results[index] for option in self._options]

    def _in_results(self, rows: Mask) -> list[Mask]:
        return [self._from_rows(rows, b.shape, self._result_axes(n)) for n, b in enumerate(self.op.outputs)]

    def _nonzero_rows(self) -> Mask:
        op, axes = self.op, self._operand_axes(0)
        is_linear = op.name in self._LINEAR or next(iter(op.args)) in ("grad", "grad_in", "grad_output")
        if (is_linear or (op.name == "constant_pad_nd" and not op.args.get("value"))) and None not in axes:
            return self._to_rows(self.facts.nonzero(op.operands[0]), axes)
        return self.facts.ops.full((self.facts.parts, *self._lengths), True)

    def nonzero(self) -> list[Mask]:
        return self._in_results(self._nonzero_rows())

    def compute(self, needs: list[Mask]) -> list[Mask]:
        op, rows = self.op, self._to_rows(needs[0], self._result_axes(0))
        for index, need in list(enumerate(needs))[1:]:
            rows |= self._to_rows(need, self._result_axes(index))
        rows &= self._nonzero_rows()
        for index, view in enumerate(op.operands):
            if not self.facts.is_in_setup(view):
                self._demand(index, view, self._from_rows(rows, view.shape, self._operand_axes(index)))
        can_skip = op.name in (*self._SKIPPING, "native_layer_norm", "_softmax_backward_data")
        if can_skip and self._result_axes(0) == list(range(len(op.result.shape) - 1)):
            self.masks["rows"] = _flat(rows)
        return self._in_results(rows)

    def _demand(self, index: int, view: View, rows: Mask) -> None:
        self.facts.demand(view, rows)


class Softmax(RowWise):
    def nonzero(self) -> list[Mask]:
        shape = self.op.result.shape
        if (visible := self.facts.visible(self.op.args["self"], shape)) is None:
            return []
        # Where finfo.min hides every score of a row, they all get the same weight.
        return [visible | ~visible.any(_from_the_end(self.op.args["dim"], len(shape)))]


class SoftmaxBackward(RowWise):
    def nonzero(self) -> list[Mask]:
        return [super().nonzero()[0] & self.facts.nonzero(self.op.args["output"])]

    def _demand(self, index: int, view: View, rows: Mask) -> None:
        need = rows & self.facts.nonzero(self.op.args["output"]) if index == 0 else rows
        self.facts.demand(view, need, read=rows)


class Indexing(RowWise):
    """Takes rows by indices from the batch, or adds to them, as for the positions that a loss predicts."""

    def applies(self) -> bool:
        return True

    def _picked(self) -> Mask:
        """The rows of `self` that the indices name."""
        op, facts, table = self.op, self.facts, self.op.args["self"]
        if "indices" in op.args:
            by_axis = {axis: index for axis, index in enumerate(op.args["indices"]) if index}
        else:
            by_axis = {op.args["dim"] % max(table.rank, 1): op.args["index"]}
        indices = list(by_axis.values())
        are_positions = all(facts.is_given(index) and index.dtype.itemsize > 1 for index in indices)
        if not are_positions or max(by_axis) >= table.rank - 1:
            return facts.full(table)
        spread: list[View | None]
        if op.name in ("gather", "scatter_add"):
            (index,) = indices
            if index.expanded(index.shape).strides[-1]:
                return facts.full(table)
            own = replace(index, shape=index.shape[:-1], strides=index.strides[:-1]).spread(facts.parts)
            axes = list(range(table.rank - 1))
            spread = [own if axis in by_axis else None for axis in axes]
        else:
            shape = tuple(torch.broadcast_shapes(*(index.shape for index in indices)))
            axes, spread = list(by_axis), [index.expanded(shape).spread(facts.parts) for index in indices]
        lengths = (facts.parts, *(table.shape[axis] for axis in axes))
        marks = facts.ops.call(masked.mark, lengths, shape=lengths, indices=(None, *spread))
        broadcast = (n if axis in axes else 1 for axis, n in enumerate(table.shape))
        return facts.ops.of(marks.whole).reshape(facts.parts, *broadcast)

    def nonzero(self) -> list[Mask]:
        if self.op.name in ("gather", "index", "index_select"):
            return []
        changed, axes = self._picked(), self._operand_axes(-1)
        if self.op.name == "scatter_add" and axes:
            changed &= self._in_results(self._to_rows(self.facts.nonzero(self.op.args["src"]), axes))[0]
        return [self.facts.nonzero(self.op.args["self"]) | changed]

    def _demand(self, index: int, view: View, rows: Mask) -> None:
        is_table = index == 0 and self.op.name in ("gather", "index", "index_select")
        self.facts.demand(view, rows & self._picked() if is_table else rows)


class Selection(Rule):
    """`x[mask]` and its backward pass, whose other tensors have shapes that depend on the batch."""

    def applies(self) -> bool:
        if self.op.name not in ("index", "index_put") or len(self.op.args["indices"]) != 1:
            return False
        table, (mask,) = self.op.args["self"], self.op.args["indices"]
        return table.is_static and table.size > 0 and mask.dtype == torch.bool and self.facts.is_given(mask)

    def _selected(self) -> Mask:
        selected = self.facts.differs(self.op.args["indices"][0])
        return selected.reshape(*selected.shape, *[1] * (1 + self.op.args["self"].rank - len(selected.shape)))

    def nonzero(self) -> list[Mask]:
        return (
            [] if self.op.name == "index" else [self.facts.nonzero(self.op.args["self"]) | self._selected()]
        )

    def compute(self, needs: list[Mask]) -> list[Mask]:
        if self.op.name == "index_put":
            return super().compute(needs)
        self.facts.demand(self.op.args["self"], self._selected())
        return []


class Pieces(Rule):
    """`cat` and `slice_backward`."""

    def _filled(self) -> list[tuple[View, View]]:
        return [(place, source) for place, source in pieces_of(self.op) or () if source]

    def applies(self) -> bool:
        return bool(self._filled())

    def nonzero(self) -> list[Mask]:
        facts, whole = self.facts, self.op.result.whole
        sources = [(place, facts.nonzero(source)) for place, source in self._filled()]
        if self.op.name == "cat" and all(mask.is_full for _, mask in sources):
            return []
        total = facts.in_memory(facts.full(whole, False), whole)
        for place, mask in sources:
            total |= facts.in_memory(mask, place)
        return [facts.through(total, whole)]

    def compute(self, needs: list[Mask]) -> list[Mask]:
        facts, whole = self.facts, self.op.result.whole
        live = needs[0] & facts.nonzero(whole)
        for place, source in self._filled():
            facts.demand(source, facts.through(facts.in_memory(live, whole), place))
        self._attach_rows(live)
        if (
            "rows" in self.masks
            and self.masks["rows"].shape[_from_the_end(self.op.args["dim"], whole.rank)] > 1
        ):
            del self.masks["rows"]  # the pieces' loops share one mask
        return [live]


class Overwrite(Rule):
    def _place(self) -> View:
        return View(self.op.result, *(self.op.args[name] for name in ("shape", "strides", "offset")))

    def nonzero(self) -> list[Mask]:
        facts, args = self.facts, self.op.args
        written = facts.in_memory(facts.nonzero(args["value"]), self._place())
        return [facts.nonzero(args["base"]) | facts.through(written, self.op.result.whole)]

    def compute(self, needs: list[Mask]) -> list[Mask]:
        facts, args = self.facts, self.op.args
        facts.demand(args["base"], needs[0])
        facts.demand(
            args["value"], facts.through(facts.in_memory(needs[0], self.op.result.whole), self._place())
        )
        return needs


class Sum(Rule):
    def applies(self) -> bool:
        return self.op.operands[0].rank > 0 and self.op.result.dtype.is_floating_point

    def _reduced(self) -> list[int]:
        rank = self.op.operands[0].rank
        return sorted({_from_the_end(dim, rank) for dim in self.op.args["dim"] or range(rank)})

    def nonzero(self) -> list[Mask]:
        if self.op.phase is Phase.FORWARD:
            return []
        nonzero = self.facts.nonzero(self.op.operands[0]).any(*self._reduced())
        nonzero = nonzero.reshape(self.facts.parts, *self.op.result.shape)
        return [nonzero] if nonzero.distinct > self.facts.parts else []

    def compute(self, needs: list[Mask]) -> list[Mask]:
        facts, (source,), reduced = self.facts, self.op.operands, self._reduced()
        nonzero = facts.nonzero(source)
        live = needs[0] & facts.nonzero(self.op.result.whole)
        sums = live.reshape(*nonzero.any(*reduced).shape)
        terms, trailing = sums.expand(nonzero.shape), range(reduced[-1] + 1, 0)
        is_block = source.is_contiguous and reduced == list(range(reduced[0], reduced[-1] + 1))
        if is_block and math.prod(source.shape[axis] for axis in reduced) > 1:
            if all(source.shape[axis] == 1 for axis in trailing):
                self.masks["rows"] = _flat(sums)
            elif not any(map((terms & nonzero).varies, trailing)):
                terms &= nonzero
                self.masks["inner"] = _flat(terms.any(*trailing))
        facts.demand(source, terms)
        return [live]


class Matmul(Rule):
    def _factors(self) -> tuple[Mask, Mask]:
        """Where they may be nonzero. A single row or column may be a mask that pools the tokens."""
        facts = self.facts
        left, right = (
            facts.differs(view) if 1 in view.shape[-2:] and facts.is_from_batch(view) else facts.nonzero(view)
            for view in self.op.operands[-2:]
        )
        return left, right

    def nonzero(self) -> list[Mask]:
        if len(self.op.operands) > 2 or self.op.accumulates or self.op.phase is Phase.FORWARD:
            return []
        left, right = self._factors()
        rows = _along((left & _along(right.any(-1), -2).transposed).any(-1), -2)
        return [rows & _along((right & _along(left.any(-2), -1).transposed).any(-2), -1)]

    def compute(self, needs: list[Mask]) -> list[Mask]:
        op, facts, (*biases, left, right) = self.op, self.facts, self.op.operands
        live = facts.full(op.result) if op.accumulates else needs[0] & facts.nonzero(op.result.whole)
        rows, columns = _along(live.any(-1), -2), _along(live.any(-2), -1)
        in_left, in_right = self._factors()
        inner = _along((in_left & rows).any(-2), -1) & _along((in_right & columns).any(-1), -2).transposed
        facts.demand(left, _whole_rows(rows, inner, left))
        facts.demand(right, _whole_rows(inner.transposed, columns, right))
        for bias in biases:
            facts.demand(bias.expanded(op.result.shape), live)
        self.masks = {"rows": _flat(rows), "columns": _flat(columns), "inner": _flat(inner)}
        if biases or not (rows.is_full or columns.is_full):
            return [live]
        return [rows & columns]  # more than is needed, so that less is cleared


def _whole_rows(rows: Mask, columns: Mask, matrix: View) -> Mask:
    """Their outer product, or more: whoever makes the matrix fills its contiguous axis whole anyway."""
    if rows.is_full or columns.is_full:
        return rows & columns
    return columns if matrix.innermost_axis == -2 else rows


class LayerNormBackward(Rule):
    def _rows(self) -> Mask:
        axes = range(-len(self.op.args["normalized_shape"]), 0)
        return self.facts.nonzero(self.op.args["grad_out"]).any(*axes)

    def nonzero(self) -> list[Mask]:
        return [self._rows()] if self.op.results[0] else []

    def compute(self, needs: list[Mask]) -> list[Mask]:
        rows = self._rows()
        for name, view in self.op.args.items():
            if isinstance(view, View):
                self.facts.demand(view, None if name in ("weight", "bias") else rows)
        self.masks["inner"] = _flat(rows)
        return self.nonzero()


class Loss(Rule):
    """`cross_entropy`, and `nll_loss` for each row. A row whose target is ignored has no loss or gradient."""

    def applies(self) -> bool:
        return self.op.args["target"].rank == 1 and not self.op.args.get("reduction")

    def nonzero(self) -> list[Mask]:
        facts, args = self.facts, self.op.args
        counted = facts.differs(args["target"], args["ignored" if "ignored" in args else "ignore_index"])
        if self.op.name == "nll_loss_forward":
            return [counted]
        grad = args["grad" if self.op.name == "cross_entropy" else "grad_output"]
        weighted = (counted & facts.nonzero_factor(grad.expanded(args["target"].shape))).reshape(
            *counted.shape, 1
        )
        return [counted, weighted] if self.op.name == "cross_entropy" else [weighted]

    def compute(self, needs: list[Mask]) -> list[Mask]:
        op, facts, shape = self.op, self.facts, self.facts.full(self.op.args["target"]).shape
        nonzeros, rows = self.nonzero(), facts.ops.full(shape, False)
        for need, nonzero in zip(needs, nonzeros, strict=False):
            rows |= (need & nonzero).any(*range(2, len(need.shape))).reshape(*shape)
        for name, view in op.args.items():
            if name in ("grad", "grad_output"):
                facts.demand(view.expanded(shape[1:]), rows)
            elif name == "logits" or (name == "self" and op.name == "nll_loss_forward"):
                facts.demand(view, rows.reshape(*shape, 1))
            elif isinstance(view, View) and name != "self":
                facts.demand(view)
        if op.name == "cross_entropy":
            self.masks["rows"] = rows
        return [rows.reshape(*nonzero.shape) for nonzero in nonzeros]


class Attention(Rule):
    """The fused op and its backward pass. A key is live if a live query can see it."""

    def applies(self) -> bool:
        return len({self.op.args[name].shape[:2] for name in ("query", "key", "value")}) == 1

    def _keys(self, queries: Mask) -> Mask:
        facts, args = self.facts, self.op.args
        shape, bias = (*args["query"].shape[:3], args["key"].shape[2]), args["attn_mask"]
        seen = facts.visible(0.0 if bias is None else bias, shape)
        if seen is None:
            return facts.ops.full((facts.parts, *shape[:2], shape[3], 1), True)
        if args["is_causal"] and not (queries.is_full and seen.is_full):
            order = facts.ops.call(masked.causal, shape[2:], queries=shape[2], keys=shape[3])
            seen &= facts.ops.of(order.whole).reshape(1, 1, 1, *shape[2:])
        if bias:  # a query that sees nothing attends to all that finfo.min hides, but not to what -inf does
            blind = ~seen.any(-1)
            seen |= blind & facts.exceeds(bias.expanded(shape), -math.inf) if facts.is_given(bias) else blind
        return _along((queries & seen).any(-2), -1).transposed

    def nonzero(self) -> list[Mask]:
        if "grad_out" not in self.op.args:
            return []
        queries = self.facts.nonzero(self.op.args["grad_out"]).any(-1)
        return [queries, *[self._keys(queries)] * 2]

    def compute(self, needs: list[Mask]) -> list[Mask]:
        if computed := self.nonzero():
            queries, keys, _ = computed
        else:
            queries = needs[0].any(-1) | needs[1].reshape(*needs[1].shape, 1)
            keys, computed = self._keys(queries), [queries, queries.reshape(*needs[1].shape)]
        demands = dict.fromkeys(["grad_out", "query", "out"], queries) | {"key": keys, "value": keys}
        demands["logsumexp"] = queries.reshape(*queries.shape[:-1])
        for name, view in self.op.args.items():
            if isinstance(view, View):
                self.facts.demand(view, demands.get(name))
        self.masks = {"queries": _flat(queries), "keys": _flat(keys)}
        return computed


_NAMES: dict[type[Rule], str] = {
    Pointwise: " ".join(POINTWISE),
    ShapeOnly: "empty_like full_like ones_like rand_like randint_like randn_like",
    Softmax: "_safe_softmax _softmax",
    SoftmaxBackward: "_softmax_backward_data",
    Indexing: "gather index index_add index_put index_select scatter_add",
    Pieces: "cat slice_backward",
    Overwrite: "overwrite",
    Sum: "sum",
    Matmul: "accumulate_matmul addmm baddbmm bmm mm",
    LayerNormBackward: "native_layer_norm_backward",
    Loss: "cross_entropy nll_loss_backward nll_loss_forward",
    Attention: """_scaled_dot_product_flash_attention_for_cpu dropout_attention
        _scaled_dot_product_flash_attention_for_cpu_backward dropout_attention_backward""",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def rule_for(op: Op, facts: Facts) -> Rule:
    tensors = [*op.operands, *(buffer.whole for buffer in op.outputs)]
    if op.is_static and not op.written and all(view.size for view in tensors):
        for kind in (RULES.get(op.name, RowWise), RowWise):
            if (op.rng_id is None or kind is ShapeOnly) and (rule := kind(op, facts)).applies():
                return rule
    selection = Selection(op, facts)
    return selection if selection.applies() else Rule(op, facts)
