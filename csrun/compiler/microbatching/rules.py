"""The axes along which each op keeps rows independent, or only sums them. An op not here has none."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Op

SUM = -1  # in place of a result's axis: the whole result is the sum of the parts' results


class Option(NamedTuple):
    """Running the op on matching parts of these axes gives the matching parts of its results."""

    operands: list[int | None]  # in the order of `Op.operands`; None for one that every part needs whole
    results: list[int]
    size_argument: str | None = None  # holds the first result's shape, or the length of its axis
    row_numbers: int | None = None  # an operand that must count 0, 1, 2... along its axis, as must its parts
    lengths_may_differ: bool = False


Rule = Callable[[Op], Iterable[Option]]
RULES: dict[str, Rule] = {}


def options(op: Op) -> Iterable[Option]:
    known = op.name in RULES and not op.written and all(b.whole.is_static for b in op.outputs)
    return RULES[op.name](op) if known and all(view.is_static for view in op.operands) else ()


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _option(op: Op, results: list[int], size_argument: str | None = None, /, **axes: int | None) -> Option:
    named = [name for name, value in op.args.items() if isinstance(value, View)]
    return Option([axes.get(name) for name in named], results, size_argument)


def _axes(dims: int | Iterable[int] | None, rank: int) -> set[int]:
    """No dimensions means all of them."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(rank))
    return {dim % max(rank, 1) for dim in listed}


def _broadcast(view: View, axis: int, rank: int) -> int | None:
    own = axis - (rank - view.rank)
    return own if own >= 0 and view.shape[own] > 1 else None


def _except(op: Op, mixed: set[int], size_argument: str | None = None) -> Iterator[Option]:
    """For an op whose tensors all line up, and which works along the `mixed` axes."""
    for axis in sorted(set(range(len(op.result.shape))) - mixed):
        yield Option([axis] * len(op.operands), [axis] * len(op.results), size_argument)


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
def _pointwise(op: Op) -> Iterator[Option]:
    rank = len(op.result.shape)
    for axis in range(rank):
        yield Option([_broadcast(view, axis, rank) for view in op.operands], [axis] * len(op.results))


@_rule("""
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data cummax cummin
    cumprod cumsum gather glu glu_backward logcumsumexp scatter scatter_add scatter_reduce sort topk
""")
def _along_dim(op: Op) -> Iterator[Option]:
    return _except(op, _axes(op.args["dim"], len(op.result.shape)))


@_rule("cat")
def _concatenation(op: Op) -> Iterator[Option]:
    """Even along the rows, as when two views of each sample go through one network."""
    for axis in range(len(op.result.shape)):
        yield Option([axis] * len(op.operands), [axis], lengths_may_differ=True)


@_rule("flip roll")
def _along_dims(op: Op) -> Iterator[Option]:
    return _except(op, _axes(op.args["dims"], len(op.result.shape)))


@_rule("slice_backward unfold_backward")
def _view_backward(op: Op) -> Iterator[Option]:
    return _except(op, _axes(op.args["dim"], len(op.result.shape)), "input_sizes")


@_rule("diagonal_backward")
def _diagonal_backward(op: Op) -> Iterator[Option]:
    rank = len(op.result.shape)
    for own, axis in enumerate(sorted(set(range(rank)) - _axes([op.args["dim1"], op.args["dim2"]], rank))):
        yield Option([own], [axis], "input_sizes")


@_rule("tril triu")
def _on_matrices(op: Op) -> Iterator[Option]:
    return _except(op, _axes([-2, -1], len(op.result.shape)))


@_rule("view_as_complex view_as_real")
def _complex_pairs(op: Op) -> Iterator[Option]:
    return _except(op, {max(op.operands[0].rank, len(op.result.shape)) - 1})


@_rule("constant_pad_nd")
def _padding(op: Op) -> Iterator[Option]:
    rank = len(op.result.shape)
    return _except(op, {rank - 1 - index // 2 for index, width in enumerate(op.args["pad"]) if width})


@_rule("""
    all amax amin aminmax any argmax argmin kthvalue linalg_vector_norm logsumexp max median min nansum norm
    prod std std_mean sum var var_mean
""")
def _reduction(op: Op) -> Iterator[Option]:
    if len(op.operands) > 1:  # max and min of two tensors
        return
    rank = op.operands[0].rank
    reduced = _axes(op.args.get("dim"), rank)
    for axis in range(rank):
        if axis not in reduced:
            kept = axis if op.args.get("keepdim") else axis - sum(other < axis for other in reduced)
            yield Option([axis], [kept] * len(op.results))
        elif op.name in ("sum", "nansum"):
            yield Option([axis], [SUM])


@_rule("mm bmm addmm baddbmm")
def _product(op: Op) -> Iterator[Option]:
    rank = len(op.result.shape)
    bias = op.operands[:-2]
    ways: list[tuple[int | None, int | None, int]] = [(rank - 2, None, rank - 2), (None, rank - 1, rank - 1)]
    for left, right, result in ways + [(0, 0, 0)] * (rank - 2):
        yield Option([*(_broadcast(view, result, rank) for view in bias), left, right], [result])
    if not bias:
        yield Option([rank - 1, rank - 2], [SUM])


@_rule("_trilinear")
def _trilinear(op: Op) -> Iterator[Option]:
    """Three tensors get new axes, are multiplied, and lose the summed axes. It is behind nn.Bilinear."""

    def without(absent: list[int], axis: int) -> int | None:
        return None if axis in absent else axis - sum(other < axis for other in absent)

    absences = [op.args[name] for name in ("expand1", "expand2", "expand3", "sumdim")]
    if all(axis >= 0 for absent in absences for axis in absent):
        for axis in range(op.operands[0].rank + len(absences[0])):
            *operands, result = (without(absent, axis) for absent in absences)
            yield Option(operands, [SUM if result is None else result])


@_rule("embedding")
def _embedding(op: Op) -> Iterator[Option]:
    for axis in range(op.args["indices"].rank):
        yield _option(op, [axis], indices=axis)


@_rule("index_add index_copy index_fill index_select")
def _selection(op: Op) -> Iterator[Option]:
    rank = len(op.result.shape)
    for axis in range(rank):
        if axis != op.args["dim"] % rank:
            yield _option(op, [axis], self=axis, source=axis)
        elif op.name == "index_select":
            yield _option(op, [axis], index=0)


@_rule("index")
def _index(op: Op) -> Iterator[Option]:
    indexed = [axis for axis, index in enumerate(op.args["indices"]) if index is not None]
    table, *indices = op.operands[: 1 + len(indexed)]
    if any(index.dtype.itemsize == 1 for index in indices):  # a mask
        return
    rank = max(index.rank for index in indices)
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0  # of the indices' axes in the result
    for place, axis in enumerate(axis for axis in range(table.rank) if axis not in indexed):
        yield Option([axis, *[None] * len(indices)], [place if place < first else place + rank])
    for axis in range(rank):
        axes = [_broadcast(index, axis, rank) for index in indices]
        yield Option([None, *axes], [first + axis])
        for position, own in enumerate(axes):
            if own is not None:  # as in `hidden[torch.arange(rows), last]`
                yield Option([indexed[position], *axes], [first + axis], row_numbers=1 + position)


@_rule("index_put")
def _index_put(op: Op) -> Iterator[Option]:
    """The values are laid out as the result of `index` would be."""
    table, *indices, values = op.operands
    rank = table.rank - len(indices) + max(index.rank for index in indices)
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.size == 1:  # as in `x[mask] = 0`
        first = op.args["indices"].index(indices[0])
        for axis in range(table.rank):
            yield Option([axis, axis - first if 0 <= axis - first < indices[0].rank else None, None], [axis])
    for read in _index(op):
        if (own := read.operands[0]) is not None:
            operands = [*read.operands, _broadcast(values, read.results[0], rank)]
            yield Option(operands, [own], row_numbers=read.row_numbers)


@_rule("native_layer_norm")
def _layer_norm(op: Op) -> Iterator[Option]:
    for axis in range(op.args["input"].rank - len(op.args["normalized_shape"])):
        yield _option(op, [axis] * 3, input=axis)


@_rule("native_layer_norm_backward")
def _layer_norm_backward(op: Op) -> Iterator[Option]:
    for axis in range(op.args["input"].rank - len(op.args["normalized_shape"])):
        yield _option(op, [axis, SUM, SUM], grad_out=axis, input=axis, mean=axis, rstd=axis)


@_rule("native_batch_norm")
def _batch_norm(op: Op) -> Iterator[Option]:
    if not op.args["training"]:  # its other two results are then empty
        yield _option(op, [0, SUM, SUM], input=0)
    elif op.args["running_mean"] is None:  # InstanceNorm folds the batch into the channels
        yield _option(op, [1, 0, 0], input=1, weight=0, bias=0)


@_rule("native_batch_norm_backward")
def _batch_norm_backward(op: Op) -> Iterator[Option]:
    if not op.args["train"]:
        yield _option(op, [0, SUM, SUM], grad_out=0, input=0)
    elif op.args["running_mean"] is None:
        yield _option(op, [1, 0, 0], grad_out=1, input=1, weight=0, save_mean=0, save_invstd=0)


@_rule("native_group_norm")
def _group_norm(op: Op) -> Iterator[Option]:
    yield _option(op, [0, 0, 0], "N", input=0)


@_rule("native_group_norm_backward")
def _group_norm_backward(op: Op) -> Iterator[Option]:
    yield _option(op, [0, SUM, SUM], "N", grad_out=0, input=0, mean=0, rstd=0)


@_rule("convolution")
def _convolution(op: Op) -> Iterator[Option]:
    yield _option(op, [0], input=0)


@_rule("convolution_backward")
def _convolution_backward(op: Op) -> Iterator[Option]:
    yield _option(op, [0, SUM, SUM], grad_output=0, input=0)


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
def _per_channel(op: Op) -> Iterator[Option]:
    """The first axis is the batch or, without one, the channel. These ops mix neither."""
    yield Option(
        [0] * len(op.operands), [0] * len(op.results), "input_size" if "input_size" in op.args else None
    )


@_rule("col2im grid_sampler_2d grid_sampler_2d_backward im2col pixel_shuffle pixel_unshuffle")
def _per_image(op: Op) -> Iterator[Option]:
    if max(op.operands[0].rank, len(op.result.shape)) >= 4:
        yield Option([0] * len(op.operands), [0] * len(op.results))


@_rule("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    dropout_attention dropout_attention_backward
""")
def _attention(op: Op) -> Iterator[Option]:
    mask = op.args["attn_mask"]
    tensors = dict.fromkeys(op.args, 0) | {"attn_mask": mask and _broadcast(mask, 0, 4), "column_keys": None}
    yield _option(op, [0] * len(op.results), **tensors)


@_rule("nll_loss_forward nll_loss_backward")
def _nll_loss(op: Op) -> Iterator[Option]:
    if op.args["self"].rank == 2 and op.args["reduction"] == 0:  # the total weight is then 0
        yield _option(op, [0, SUM][: len(op.results)], grad_output=0, self=0, target=0)
