"""The micro-batching rules: the axes along which each op keeps rows independent, or only sums them.

An op without a rule is assumed to mix its rows, so a model whose loss needs it runs on the whole batch.

To add a rule:

1. If the op works like a group below, add its ATen name to that group, such as `POINTWISE`. Otherwise write a
   function that yields an `OpAxes` for each axis that can be split. `op.args` has the names of its schema:

       @_rule("convolution_backward")
       def _convolution_backward(op: Op) -> Iterator[OpAxes]:
           # The input's gradient is split as the input is. Those of the weight and the bias are summed.
           yield _by_name(op, [0, SUM, SUM], grad_output=0, input=0)

2. Give its backward op a rule too.
3. Add a call of the op to tests/compiler/microbatching/samples.py. test_rules.py then checks every split
   against the real operator.

Dead-token skipping uses these rules too, for any op that has no rule of its own in `liveness/rules/`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Op

SUM = -1  # in place of a result's axis: the whole result is the sum of the micro-batches' results


class OpAxes(NamedTuple):
    """An axis of each operand and result, such that slicing the operands gives that slice of the results."""

    operands: list[int | None]  # in the order of `Op.operands`; None for one that is needed whole
    results: list[int]
    size_argument: str | None = None  # the argument that holds the first result's shape, or its axis's length
    arange_operand: int | None = None  # an operand that must hold 0, 1, 2... along its axis
    lengths_may_differ: bool = False


SplitRule = Callable[[Op], Iterable[OpAxes]]
RULES: dict[str, SplitRule] = {}


def splittable_axes(op: Op) -> Iterable[OpAxes]:
    tensors = [*op.operands, *(buffer.whole for buffer in op.outputs)]
    if op.name in RULES and not op.written and all(view.is_static for view in tensors):
        return RULES[op.name](op)
    return ()


def _rule(names: str) -> Callable[[SplitRule], SplitRule]:
    def register(rule: SplitRule) -> SplitRule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _by_name(op: Op, results: list[int], size_argument: str | None = None, /, **axes: int | None) -> OpAxes:
    """Take the operands' axes by argument name. An operand that is not named is needed whole."""
    names = [name for name, value in op.args.items() if isinstance(value, View)]
    return OpAxes([axes.get(name) for name in names], results, size_argument)


def _same_axis(op: Op, axis: int, size_argument: str | None = None) -> OpAxes:
    return OpAxes([axis] * len(op.operands), [axis] * len(op.results), size_argument)


def _all_except(op: Op, dims: int | Iterable[int], size_argument: str | None = None) -> Iterator[OpAxes]:
    """Yield every axis but `dims`, for an op whose operands and results have the same axes."""
    rank = len(op.result.shape)
    for axis in range(rank):
        if axis not in _axes(dims, rank):
            yield _same_axis(op, axis, size_argument)


def _axes(dims: int | Iterable[int], rank: int) -> set[int]:
    """Convert a `dim` argument to non-negative axes."""
    return {dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims)}


def _broadcast(view: View, axis: int, rank: int) -> int | None:
    """Return the operand's axis that lines up with this axis of the result, or None if it is broadcast."""
    own = axis - (rank - view.rank)
    return own if own >= 0 and view.shape[own] > 1 else None


def _without(removed: Collection[int], axis: int) -> int | None:
    """Return the number of `axis` once the `removed` axes are gone, or None if it is one of them."""
    return None if axis in removed else axis - sum(other < axis for other in removed)


POINTWISE = """
    _prelu_kernel _prelu_kernel_backward _to_copy abs acos acosh add addcdiv addcmul asin asinh atan atan2
    atanh bernoulli bitwise_and bitwise_not bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min clone
    complex conj_physical copysign cos cosh digamma div elu elu_backward empty_like eq erf erfc erfinv exp
    exp2 expm1 exponential fill floor floor_divide fmax fmin fmod frac full_like ge gelu gelu_backward gt
    hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward hypot isinf isnan isneginf isposinf le leaky_relu leaky_relu_backward lerp lgamma log
    log10 log1p log2 log_sigmoid_backward log_sigmoid_forward logaddexp logical_and logical_not logical_or
    logical_xor logit logit_backward lt masked_fill maximum minimum mish mish_backward mul nan_to_num
    native_dropout native_dropout_backward ne neg normal normal_functional ones_like polar polygamma pow
    rand_like randint_like randn_like reciprocal relu remainder round rsqrt rsub sgn sigmoid sigmoid_backward
    sign signbit silu silu_backward sin sinc sinh softplus softplus_backward softshrink softshrink_backward
    special_entr special_xlog1py sqrt sub tan tanh tanh_backward threshold threshold_backward trunc uniform
    where xlogy dropout
""".split()  # noqa: SIM905


@_rule(" ".join(POINTWISE))
def _pointwise(op: Op) -> Iterator[OpAxes]:
    rank = len(op.result.shape)
    for axis in range(rank):
        yield OpAxes([_broadcast(view, axis, rank) for view in op.operands], [axis] * len(op.results))


@_rule("""
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data cummax cummin
    cumprod cumsum gather glu glu_backward logcumsumexp scatter scatter_add scatter_reduce sort topk
""")
def _along_dim(op: Op) -> Iterator[OpAxes]:
    return _all_except(op, op.args["dim"])


@_rule("cat")
def _concatenation(op: Op) -> Iterator[OpAxes]:
    """`cat` can be split on any axis, even the one that it joins along, as with two views of each sample."""
    for axis in range(len(op.result.shape)):
        yield OpAxes([axis] * len(op.operands), [axis], lengths_may_differ=True)


@_rule("_fft_c2c _fft_c2r _fft_r2c")
def _fourier(op: Op) -> Iterator[OpAxes]:
    return _all_except(op, op.args["dim"])


@_rule("csrun::ctc")
def _ctc(op: Op) -> Iterator[OpAxes]:
    if op.args["targets"].rank == 2:  # otherwise the samples' targets are concatenated
        yield _by_name(op, [0, 1], log_probs=1, targets=0, lengths=0, target_lengths=0)


@_rule("csrun::expert_matmul")
def _expert_matmul(op: Op) -> Iterator[OpAxes]:
    yield _by_name(op, [0], rows=0, experts=0)


@_rule("csrun::expert_weight_gradient")
def _expert_weight_gradient(op: Op) -> Iterator[OpAxes]:
    yield _by_name(op, [SUM], left=0, right=0, experts=0)


@_rule("flip roll")
def _along_dims(op: Op) -> Iterator[OpAxes]:
    return _all_except(op, op.args["dims"] or range(len(op.result.shape)))  # `roll` without dims flattens


@_rule("slice_backward unfold_backward")
def _view_backward(op: Op) -> Iterator[OpAxes]:
    return _all_except(op, op.args["dim"], "input_sizes")


@_rule("diagonal_backward")
def _diagonal_backward(op: Op) -> Iterator[OpAxes]:
    rank = len(op.result.shape)
    for own, axis in enumerate(sorted(set(range(rank)) - _axes([op.args["dim1"], op.args["dim2"]], rank))):
        yield OpAxes([own], [axis], "input_sizes")


@_rule("tril triu")
def _on_matrices(op: Op) -> Iterator[OpAxes]:
    return _all_except(op, [-2, -1])


@_rule("view_as_complex view_as_real")
def _complex_pairs(op: Op) -> Iterator[OpAxes]:
    return _all_except(op, [-1] if op.name == "view_as_real" else [])


@_rule("constant_pad_nd")
def _padding(op: Op) -> Iterator[OpAxes]:
    """`pad` holds two widths for each axis, starting from the last."""
    return _all_except(op, [-1 - index // 2 for index, width in enumerate(op.args["pad"]) if width])


@_rule("""
    all amax amin aminmax any argmax argmin kthvalue linalg_vector_norm logsumexp max median min nansum norm
    prod std std_mean sum var var_mean
""")
def _reduction(op: Op) -> Iterator[OpAxes]:
    if len(op.operands) > 1:  # max and min of two tensors
        return
    rank = op.operands[0].rank
    dims = op.args.get("dim")
    reduced = _axes(dims, rank) if dims or dims == 0 else range(rank)  # no dims means all of them
    for axis in range(rank):
        if (kept := _without(reduced, axis)) is not None:
            yield OpAxes([axis], [axis if op.args.get("keepdim") else kept] * len(op.results))
        elif op.name in ("sum", "nansum"):
            yield OpAxes([axis], [SUM])


@_rule("mm bmm addmm baddbmm")
def _matmul(op: Op) -> Iterator[OpAxes]:
    rank, biases = len(op.result.shape), op.operands[:-2]
    rows, columns = rank - 2, rank - 1
    ways = [(rows, None, rows), (None, columns, columns), *((axis, axis, axis) for axis in range(rows))]
    for left, right, result in ways:
        yield OpAxes([*(_broadcast(bias, result, rank) for bias in biases), left, right], [result])
    if not biases:  # the inner axis, as in a weight's gradient
        yield OpAxes([columns, rows], [SUM])


@_rule("_trilinear")
def _trilinear(op: Op) -> Iterator[OpAxes]:
    """nn.Bilinear's op. It unsqueezes three tensors, multiplies them, and sums over `sumdim`."""
    missing_axes = [op.args[name] for name in ("expand1", "expand2", "expand3", "sumdim")]
    if all(axis >= 0 for missing in missing_axes for axis in missing):
        for axis in range(op.operands[0].rank + len(op.args["expand1"])):
            *operands, result = (_without(missing, axis) for missing in missing_axes)
            yield OpAxes(operands, [SUM if result is None else result])


@_rule("embedding")
def _embedding(op: Op) -> Iterator[OpAxes]:
    for axis in range(op.args["indices"].rank):
        yield _by_name(op, [axis], indices=axis)


@_rule("index_add index_copy index_fill index_select")
def _index_along_dim(op: Op) -> Iterator[OpAxes]:
    rank = len(op.result.shape)
    for axis in range(rank):
        if axis != op.args["dim"] % rank:
            yield _by_name(op, [axis], self=axis, source=axis)
        elif op.name == "index_select":
            yield _by_name(op, [axis], index=0)


@_rule("index")
def _index(op: Op) -> Iterator[OpAxes]:
    indexed = [axis for axis, index in enumerate(op.args["indices"]) if index is not None]
    table, *indices = op.operands[: 1 + len(indexed)]
    if any(index.dtype.itemsize == 1 for index in indices):  # a boolean mask
        return
    rank = max(index.rank for index in indices)
    # As in NumPy, the indices' axes replace the indexed axes if those are adjacent, and else come first.
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    for place, axis in enumerate(axis for axis in range(table.rank) if axis not in indexed):
        yield OpAxes([axis, *[None] * len(indices)], [place if place < first else place + rank])
    for axis in range(rank):
        axes = [_broadcast(index, axis, rank) for index in indices]
        yield OpAxes([None, *axes], [first + axis])
        for position, own in enumerate(axes):
            if own is not None:  # as in `hidden[torch.arange(rows), last]`
                yield OpAxes([indexed[position], *axes], [first + axis], arange_operand=1 + position)


@_rule("index_put")
def _index_put(op: Op) -> Iterator[OpAxes]:
    """The values are laid out as the result of `index` would be."""
    table, *indices, values = op.operands
    rank = table.rank - len(indices) + max(index.rank for index in indices)
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.size == 1:  # as in `x[mask] = 0`
        first = op.args["indices"].index(indices[0])
        for axis in range(table.rank):
            yield OpAxes([axis, axis - first if 0 <= axis - first < indices[0].rank else None, None], [axis])
    for read in _index(op):
        if (own := read.operands[0]) is not None:
            operands = [*read.operands, _broadcast(values, read.results[0], rank)]
            yield OpAxes(operands, [own], arange_operand=read.arange_operand)


@_rule("native_layer_norm")
def _layer_norm(op: Op) -> Iterator[OpAxes]:
    for axis in range(op.args["input"].rank - len(op.args["normalized_shape"])):
        yield _by_name(op, [axis] * 3, input=axis)


@_rule("native_layer_norm_backward")
def _layer_norm_backward(op: Op) -> Iterator[OpAxes]:
    for axis in range(op.args["input"].rank - len(op.args["normalized_shape"])):
        yield _by_name(op, [axis, SUM, SUM], grad_out=axis, input=axis, mean=axis, rstd=axis)


@_rule("native_batch_norm")
def _batch_norm(op: Op) -> Iterator[OpAxes]:
    if not op.args["training"]:  # its other two results are then empty
        yield _by_name(op, [0, SUM, SUM], input=0)
    elif op.args["running_mean"] is None:  # InstanceNorm folds the batch into the channels
        yield _by_name(op, [1, 0, 0], input=1, weight=0, bias=0)


@_rule("native_batch_norm_backward")
def _batch_norm_backward(op: Op) -> Iterator[OpAxes]:
    if not op.args["train"]:
        yield _by_name(op, [0, SUM, SUM], grad_out=0, input=0)
    elif op.args["running_mean"] is None:
        yield _by_name(op, [1, 0, 0], grad_out=1, input=1, weight=0, save_mean=0, save_invstd=0)


@_rule("native_group_norm")
def _group_norm(op: Op) -> Iterator[OpAxes]:
    yield _by_name(op, [0, 0, 0], "N", input=0)


@_rule("native_group_norm_backward")
def _group_norm_backward(op: Op) -> Iterator[OpAxes]:
    yield _by_name(op, [0, SUM, SUM], "N", grad_out=0, input=0, mean=0, rstd=0)


@_rule("convolution")
def _convolution(op: Op) -> Iterator[OpAxes]:
    yield _by_name(op, [0], input=0)


@_rule("convolution_backward")
def _convolution_backward(op: Op) -> Iterator[OpAxes]:
    yield _by_name(op, [0, SUM, SUM], grad_output=0, input=0)


@_rule("""
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
    _upsample_nearest_exact2d _upsample_nearest_exact2d_backward adaptive_max_pool2d
    adaptive_max_pool2d_backward avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices
    max_pool3d_with_indices_backward max_unpool2d reflection_pad1d reflection_pad1d_backward reflection_pad2d
    reflection_pad2d_backward replication_pad1d replication_pad1d_backward replication_pad2d
    replication_pad2d_backward upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d
    upsample_bilinear2d_backward upsample_linear1d upsample_linear1d_backward upsample_nearest1d
    upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d
    upsample_nearest3d_backward upsample_trilinear3d upsample_trilinear3d_backward
""")
def _per_channel(op: Op) -> Iterator[OpAxes]:
    """The first axis is the batch or, for an unbatched input, the channel. These ops mix neither."""
    yield _same_axis(op, 0, "input_size" if "input_size" in op.args else None)


@_rule("col2im grid_sampler_2d grid_sampler_2d_backward im2col pixel_shuffle pixel_unshuffle")
def _per_image(op: Op) -> Iterator[OpAxes]:
    if max(op.operands[0].rank, len(op.result.shape)) >= 4:
        yield _same_axis(op, 0)


@_rule("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    dropout_attention dropout_attention_backward
""")
def _attention(op: Op) -> Iterator[OpAxes]:
    mask = op.args["attn_mask"]
    axes = dict.fromkeys(op.args, 0) | {"attn_mask": mask and _broadcast(mask, 0, 4), "column_keys": None}
    yield _by_name(op, [0] * len(op.results), **axes)


@_rule("nll_loss_forward nll_loss_backward")
def _nll_loss(op: Op) -> Iterator[OpAxes]:
    if op.args["self"].rank == 2 and op.args["reduction"] == 0:  # "none"; the total weight is then 0
        results = [0, SUM] if op.name == "nll_loss_forward" else [0]
        yield _by_name(op, results, grad_output=0, self=0, target=0)
