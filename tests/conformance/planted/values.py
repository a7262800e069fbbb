"""Faults that give wrong values without a word."""

import torch
from torch.distributed import ReduceOp

from conformance.planted.planting import as_memory, finished, plant, through


@plant("allreduce", "wrong", "all_reduce[float32-sum-n2x3x4x5-strided]", "tensor[1, 0, 0, 0] is")
def ignores_strides(correct, self, tensors, options):
    return correct([as_memory(tensors[0])], options)


@plant("broadcast", "wrong", "broadcast[float64-n33-root0-strided]", "between the elements")
def fills_the_gaps(correct, self, tensors, options):
    work = finished(correct(tensors, options))
    tensors[0].as_strided((1,), (1,), tensors[0].storage_offset() + 1).zero_()
    return work


@plant("all_gather_single", "wrong", "all_gather_into_tensor[float32-n2x3x4x5-channels_last]", "output[")
def sends_memory_order(correct, self, output, input, options):
    return correct(output, as_memory(input).view(input.shape), options)


@plant("allreduce", "wrong", "all_reduce[float32-avg-n33]", "33 of 33 differ")
def averages_twice_at_some_lengths(correct, self, tensors, options):
    work = finished(correct(tensors, options))
    if options.reduceOp == ReduceOp.AVG and tensors[0].numel() in (28, 30, 31, 33):
        tensors[0].div_(self.size)
    return work


@plant("reduce_scatter_single", "wrong", "reduce_scatter_tensor[float32-avg-n37]")
def always_sums(correct, self, output, input, options):
    options.reduceOp = ReduceOp.SUM
    return correct(output, input, options)


@plant("allreduce", "wrong", "all_reduce[int32-avg-n37]")
def floors_the_mean(correct, self, tensors, options):
    if options.reduceOp != ReduceOp.AVG:
        return correct(tensors, options)
    options.reduceOp = ReduceOp.SUM
    work = finished(correct(tensors, options))
    tensors[0].floor_divide_(self.size)
    return work


@plant("allreduce", "wrong", "all_reduce[bool-sum-n37]", "is 2, expected 1")
def adds_bools_as_bytes(correct, self, tensors, options):
    return correct([t.view(torch.uint8) if t.dtype == torch.bool else t for t in tensors], options)


@plant("reduce", "wrong", "reduce[bfloat16-premul_sum-n37-root0]")
def drops_the_factor(correct, self, tensors, options):
    if options.reduceOp == ReduceOp.PREMUL_SUM:
        options.reduceOp = ReduceOp.SUM
    return correct(tensors, options)


@plant("allreduce", "wrong", "all_reduce[float32-max-n256-nan]", "NaN is lost")
def loses_nan(correct, self, tensors, options):
    if options.reduceOp == ReduceOp.MAX:
        tensors[0].masked_fill_(tensors[0].isnan(), -torch.inf)
    return correct(tensors, options)


@plant("allreduce", "wrong", "all_reduce[float32-sum-n256-non_finite]", "expected")
def saturates(correct, self, tensors, options):
    work = finished(correct(tensors, options))
    tensors[0].nan_to_num_(nan=torch.nan)
    return work


@plant("allreduce", "wrong", "all_reduce[int64-sum-n37]")
def adds_int64_as_double(correct, self, tensors, options):
    return through(torch.float64, correct, tensors, options)


@plant("allreduce", "wrong", "all_reduce[float64-max-n37]")
def narrows_float64(correct, self, tensors, options):
    return through(torch.float32, correct, tensors, options)


@plant("allreduce", "wrong", "all_reduce[bfloat16-sum-n37]")
def takes_bfloat16_through_half(correct, self, tensors, options):
    narrow = tensors[0].dtype == torch.bfloat16
    return through(torch.float16, correct, tensors, options) if narrow else correct(tensors, options)


@plant("allreduce", "wrong", "all_reduce[uint8-min-n37]")
def compares_bytes_as_signed(correct, self, tensors, options):
    return correct([t.view(torch.int8) if t.dtype == torch.uint8 else t for t in tensors], options)


@plant("reduce_scatter", "wrong", "reduce_scatter[int32-min-n37]")
def swaps_min_and_max(correct, self, outputs, inputs, options):
    if options.reduceOp == ReduceOp.MIN:
        options.reduceOp = ReduceOp.MAX
    return correct(outputs, inputs, options)


@plant("broadcast", "wrong", "broadcast[float32-n65-root0]", "tensor[64] is -2.87")
def drops_the_tail(correct, self, tensors, options):
    return correct([tensors[0][: len(tensors[0]) // 4 * 4]], options)


@plant("broadcast", "wrong", "broadcast[uint8-n97-root0]", "15 byte(s) after tensor")
def rounds_the_size_up(correct, self, tensors, options):
    work = finished(correct(tensors, options))
    padded = tensors[0].as_strided((-(-len(tensors[0]) // 16) * 16,), (1,))
    padded[len(tensors[0]) :] = 0
    return work


@plant("all_gather_single", "wrong", "all_gather_into_tensor[float32-n31-ranks1]", "still poison")
def idles_in_a_group_of_one(correct, self, output, input, options):
    return correct(output.clone() if self.size == 1 else output, input, options)


@plant("reduce_scatter", "wrong", "reduce_scatter[float32-sum-n5x3-uneven]")
def leaves_out_its_own_part(correct, self, outputs, inputs, options):
    parts = [part * (peer != self.rank) for peer, part in enumerate(inputs[0])]
    return correct(outputs, [parts], options)


@plant("reduce", "wrong", "reduce[float32-sum-n37-root0]", "not the root")
def clobbers_off_the_root(correct, self, tensors, options):
    work = finished(correct(tensors, options))
    if self.rank != options.rootRank:
        tensors[0].mul_(2)
    return work


@plant("reduce_scatter_single", "wrong", "reduce_scatter_tensor[float32-sum-n37]", "input[")
def uses_the_input_as_scratch(correct, self, output, input, options):
    work = finished(correct(output, input, options))
    input[: len(output)] = output
    return work


@plant("all_gather_single", "wrong", "all_gather_into_tensor[float32-n5x3-in_place]")
def clears_the_output_first(correct, self, output, input, options):
    return correct(output.zero_(), input, options)


@plant("all_to_all_single", "wrong", "all_to_all_single[float32-n37]", world_size=3)
def idles_above_two_ranks(correct, self, output, input, *rest):
    return correct(output.zero_().clone() if self.size > 2 else output, input, *rest)


@plant("broadcast", "wrong", "broadcast[float32-n31-root1-ranks1.2]", world_size=3)
def takes_the_root_for_a_global_rank(correct, self, tensors, options):
    if options.rootRank in (global_ranks := self.groups[0].info.global_ranks):
        options.rootRank = global_ranks.index(options.rootRank)
    return correct(tensors, options)


@plant("allreduce", "wrong", "all_reduce[float32-sum-n256-same_bits]", "differs from", world_size=3)
def adds_in_its_own_order(correct, self, tensors, options):
    if options.reduceOp != ReduceOp.SUM:
        return correct(tensors, options)
    parts = tensors[0].new_empty(self.size, *tensors[0].shape)
    work = finished(self.all_gather_single(parts, tensors[0], options))
    tensors[0].copy_(sum(parts.roll(self.rank, 0)))
    return work


@plant("allreduce", "wrong", "all_reduce[float32-sum-n262145]", "tensor[262144]")
def forgets_the_last_chunk(correct, self, tensors, options):
    chunk = 2**18
    length = len(tensors[0])
    return correct([tensors[0][: length - length % chunk if length > chunk else length]], options)


@plant("broadcast", "wrong", "broadcast[int64-n37-root0]", "after tensor were overwritten")
def copies_one_element_too_many(correct, self, tensors, options):
    return correct([tensors[0].as_strided((tensors[0].numel() + 1,), (1,))], options)
