"""Faults in when a call ends, and in who holds its tensors."""

import threading
import weakref

import torch

from accel_plugins.bridge.work import EngineWork
from conformance.planted.planting import finished, plant


@plant("wait", "wrong", "broadcast[float32-n128-root0-async-late]", "still poison", on=EngineWork)
def wait_does_not_wait(correct, self, timeout=None):
    return True


@plant("get_ordered_future", "wrong", "all_reduce[float32-sum-n128-async-late-future]", on=EngineWork)
def future_is_done_at_once(correct, self):
    future = torch.futures.Future()
    future.set_result([])
    return future


@plant(
    "get_ordered_future",
    "wrong",
    "all_reduce[float32-sum-n128-async-future_value]",
    "future's",
    on=EngineWork,
)
def future_holds_another_tensor(correct, self):
    return correct().then(lambda done: [torch.zeros_like(done.value()[0])])


@plant("is_completed", "wrong", "send[float32-n128-root0-async-late-poll]", "stays false", on=EngineWork)
def cannot_be_polled(correct, self):
    return False


@plant("is_completed", "wrong", "all_gather[float32-n128-async-late-poll]", "still poison", on=EngineWork)
def claims_to_be_complete(correct, self):
    return True


@plant("barrier", "wrong", "barrier[late_rank1]", "before rank 1 had entered")
def barrier_does_not_block(correct, self, options):
    return EngineWork(self.groups[0], ())


@plant("allreduce_coalesced", "wrong", "all_reduce[float32-sum-n128-manager-async-late]")
def coalescing_waits_for_nothing(correct, self, tensors, options):
    correct(tensors, options)
    return EngineWork(self.groups[0], ())


@plant("all_gather_single", "wrong", "all_gather_into_tensor[float32-n4096-async-input_dropped]")
def holds_only_a_pointer(correct, self, output, input, options):
    staged = input.clone()
    # Memory that has been freed is soon someone else's.
    weakref.finalize(input.untyped_storage(), staged.fill_, 7)
    return correct(output, staged, options)


@plant("allreduce", "wrong", "all_reduce[float32-sum-n128-async-releases_tensors]", "12 of 12")
def keeps_every_tensor(correct, self, tensors, options):
    self.__dict__.setdefault("kept", []).append(tensors)
    return correct(tensors, options)


@plant("all_gather_single", "error", "all_gather_into_tensor[float32-n128-inference_mode]", "inference")
def loses_inference_mode(correct, self, output, input, options):
    work = finished(correct(output, input, options))
    with torch.inference_mode(False):
        output.add_(0)
    return work


@plant("broadcast", "error", "broadcast[float32-n128-root0-requires_grad]", "leaf")
def trips_autograd(correct, self, tensors, options):
    work = finished(correct(tensors, options))
    tensors[0].add_(0)
    return work


@plant("allreduce", "error", "all_reduce[float32-sum-n128-async-other_thread]", "no context")
def works_on_one_thread_only(correct, self, tensors, options):
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("no context on this thread")
    return correct(tensors, options)


@plant("all_gather_single", "wrong", "all_gather_into_tensor[float32-n128-async-many_in_flight]")
def shares_one_staging_buffer(correct, self, output, input, options):
    staged = self.__dict__.setdefault(f"staging{input.shape}", torch.empty_like(input))
    return correct(output, staged.copy_(input), options)
