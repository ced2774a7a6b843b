"""Liveness rules for attention, whether it is one fused op or is written out with a softmax."""

import math

from csrun.compiler.ir.buffers import View
from csrun.compiler.liveness.masks import Mask
from csrun.compiler.liveness.rules.base import Rule, negative_axis
from csrun.compiler.liveness.rules.row_wise import RowWise
from csrun.runtime.ops import masked


class Softmax(RowWise):
    def nonzero(self) -> list[Mask]:
        shape = self.op.result.shape
        if (unmasked := self.state.unmasked(self.op.args["self"], shape)) is None:
            return []
        # If finfo.min masks out every score of a row, they all get the same weight.
        return [unmasked | ~unmasked.any(negative_axis(self.op.args["dim"], len(shape)))]


class SoftmaxBackward(RowWise):
    def nonzero(self) -> list[Mask]:
        return [super().nonzero()[0] & self.state.nonzero(self.op.args["output"])]

    def _require(self, index: int, view: View, rows: Mask) -> None:
        """The incoming gradient, which is the first operand, is multiplied by the softmax's output."""
        need = rows & self.state.nonzero(self.op.args["output"]) if index == 0 else rows
        self.state.require(view, need, read=rows)


class FusedAttention(Rule):
    """The fused op and its backward op. A key is live if a live query attends to it."""

    def applies(self) -> bool:
        return len({self.op.args[name].shape[:2] for name in ("query", "key", "value")}) == 1

    def nonzero(self) -> list[Mask]:
        if "grad_out" not in self.op.args:
            return []
        queries = self.state.nonzero(self.op.args["grad_out"]).any(-1)
        keys = self._live_keys(queries)
        return [queries, keys, keys]

    def propagate(self, needs: list[Mask]) -> list[Mask]:
        if "grad_out" in self.op.args:
            computed = self.nonzero()
            queries, keys, _ = computed
        else:
            out, logsumexp = needs[:2]
            queries = out.any(-1) | logsumexp.reshape(*logsumexp.shape, 1)
            keys, computed = self._live_keys(queries), [queries, queries.reshape(*logsumexp.shape)]
        needed = {"query": queries, "out": queries, "grad_out": queries, "key": keys, "value": keys}
        needed["logsumexp"] = queries.reshape(*queries.shape[:-1])
        for name, view in self.op.args.items():
            if isinstance(view, View):
                self.state.require(view, needed.get(name))
        self.masks = {"queries": queries.flat(), "keys": keys.flat()}
        return computed

    def _live_keys(self, queries: Mask) -> Mask:
        state, args, bias = self.state, self.op.args, self.op.args["attn_mask"]
        shape = (*args["query"].shape[:3], args["key"].shape[2])  # batch, heads, queries, keys
        attended = state.unmasked(0.0 if bias is None else bias, shape)
        if attended is None:
            return state.builder.full((state.num_micro_batches, *shape[:2], shape[3], 1), True)
        if args["is_causal"] and not (queries.is_full and attended.is_full):
            causal = state.builder.add_op(masked.causal, shape[2:], queries=shape[2], keys=shape[3])
            attended &= state.builder.from_view(causal.whole).reshape(1, 1, 1, *shape[2:])
        if bias:
            # A query whose keys are all masked out attends to those at finfo.min, but not to those at -inf.
            all_masked = ~attended.any(-1)
            if state.is_known(bias):
                all_masked &= state.exceeds(bias.expanded(shape), -math.inf)
            attended |= all_masked
        return (queries & attended).any(-2).if_varying(-1).transposed
