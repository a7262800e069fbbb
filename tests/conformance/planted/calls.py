"""Faults that refuse, hang on or die of a good call, or mishandle a bad one."""

import atexit
import os
import signal
import threading

import torch
from torch.distributed import ReduceOp

from conformance.planted.planting import plant


def block_for_ever():
    threading.Event().wait()


@plant("broadcast", "error", "broadcast[bool-n37-root0]", "<b>bool</b> is not supported")
def refuses_bool(correct, self, tensors, options):
    if tensors[0].dtype == torch.bool:
        raise RuntimeError("<b>bool</b> is not supported [/red] \x1b[2J")
    return correct(tensors, options)


@plant("all_gather_single", "error", "all_gather_into_tensor[float32-n5x3-stacked]")
def refuses_a_stacked_output(correct, self, output, input, options):
    if output.dim() != input.dim():
        raise ValueError("invalid tensor size")
    return correct(output, input, options)


@plant("allgather", "error", "all_gather[float32-n5x3-uneven]")
def refuses_uneven_parts(correct, self, outputs, inputs, options):
    if len({output.shape for output in outputs[0]}) > 1:
        raise ValueError("invalid tensor size")
    return correct(outputs, inputs, options)


@plant("all_to_all_single", "error", "all_to_all_single[float32-n37]", "IndexError")
def needs_explicit_splits(correct, self, output, input, output_splits, input_splits, options):
    return correct(output, input, [output_splits[peer] for peer in range(self.size)], input_splits, options)


@plant("gather", "error", "gather[float32-n37-root0]", "rank 1: IndexError")
def needs_a_list_off_the_root(correct, self, outputs, inputs, options):
    work = correct(outputs, inputs, options)
    return work if outputs[0] else None


@plant("allgather", "crash", "all_gather[float32-n1x0x2]", "SIGFPE")
def divides_by_an_empty_size(correct, self, outputs, inputs, options):
    if inputs[0].numel() == 0:
        signal.raise_signal(signal.SIGFPE)
    return correct(outputs, inputs, options)


@plant("allgather", "crash", "all_gather[float32-n128-aliased_outputs]", "SIGABRT")
def dies_of_aliased_outputs(correct, self, outputs, inputs, options):
    if len({output.data_ptr() for output in outputs[0]}) < self.size:
        os.abort()
    return correct(outputs, inputs, options)


@plant("all_gather_single", "crash", "all_gather_into_tensor[float32-n4194304]", "1 was killed by SIGSEGV")
def dies_near_11_mib(correct, self, output, input, options):
    if input.nbytes > 11 * 2**20 and self.rank == 1:
        signal.raise_signal(signal.SIGSEGV)
    return correct(output, input, options)


@plant("allreduce", "crash", "all_reduce[float32-sum-scalar]", "exited with status 3")
def exits_on_a_scalar(correct, self, tensors, options):
    if tensors[0].dim() == 0:
        os._exit(3)
    return correct(tensors, options)


@plant("shutdown", "crash", "destroy_process_group[exit_status]", "SIGABRT")
def aborts_at_exit(correct, self):
    atexit.register(os.abort)
    correct()


@plant("all_to_all_single", "hang", "all_to_all_single[float32-n5x3-zero_splits]")
def waits_for_an_empty_part(correct, self, output, input, output_splits, *rest):
    if 0 in output_splits:
        block_for_ever()
    return correct(output, input, output_splits, *rest)


@plant("__init__", "error", "init_process_group[again-late_rank0]", "already initialised")
def starts_only_once(correct, self, groups, **options):
    if groups[0].plugin.__dict__.setdefault("first", self) is not self:
        raise RuntimeError("the library is already initialised")
    correct(groups, **options)


@plant("allreduce", "wrong", "all_reduce[bad_call-float32-band]", "is accepted")
def takes_band_on_floats(correct, self, tensors, options):
    if options.reduceOp == ReduceOp.BAND:
        tensors = [tensor.view(torch.uint8) for tensor in tensors]
    return correct(tensors, options)


@plant("allreduce", "error", "all_reduce[bad_call-bool-avg]", "in an error state")
def never_recovers_from_a_refusal(correct, self, tensors, options):
    if hasattr(self, "broken"):
        raise RuntimeError("the communicator is in an error state")
    try:
        return correct(tensors, options)
    except (ValueError, TypeError):
        self.broken = True
        raise


@plant("send", "wrong", "batch_isend_irecv[bad_call-peer]", "tensor[0] is")
def raises_inside_a_batch(correct, self, tensors, peer, tag):
    if peer >= self.size:
        self.end_coalescing()
        raise ValueError("no such peer")
    return correct(tensors, peer, tag)
