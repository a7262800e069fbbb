"""Faults in the pool, in signals and in windows. torch's CUDA symmetric memory has had several such."""

import time

import accel_plugins
from accel_plugins.one_sided.memory import block_of
from accel_plugins.one_sided.peers import Peers
from accel_plugins.one_sided.pool import Pool
from accel_plugins.one_sided.signals import Awaited, Signals
from accel_plugins.one_sided.symmetric import Buffers
from accel_plugins.one_sided.window import Window
from accel_shm.communicator import ShmCommunicator
from conformance.planted.planting import ONE_SIDED_FAULTS
from conformance.planted.planting import plant as plant_in


def plant(method, verdict, case, says="", world_size=2, *, on):
    return plant_in(method, verdict, case, says, world_size, on, ONE_SIDED_FAULTS)


@plant("barrier", "wrong", "symmetric_memory[barrier-late]", "buffer", on=Buffers)
def barrier_does_nothing(correct, self, channel, timeout_ms):
    pass


@plant("barrier", "wrong", "symmetric_memory[barrier-late]", "buffer", 3, on=Signals)
def barrier_waits_for_one_neighbour(correct, self, channel, name, timeout=None):
    rank, size = self._peers.rank, self._peers.size
    self.send((rank + 1) % size, channel)
    self.wait([self.expect((rank - 1) % size, channel)], name, timeout)


@plant("expect", "wrong", "symmetric_memory[signal-late]", "round 1", on=Signals)
def signal_is_never_cleared(correct, self, peer, channel):
    return Awaited(peer, channel, 1)


@plant("wait_signal", "hang", "symmetric_memory[signal-burst]", on=Buffers)
def clearing_a_signal_loses_the_next(correct, self, src_rank, channel, timeout_ms):
    correct(src_rank, channel, timeout_ms)
    arrived = self._signals._words[self.rank].read(channel * self.world_size + src_rank)
    self._signals._due[src_rank, channel] = arrived


@plant("_checked", "wrong", "symmetric_memory[signal-channels]", "buffer", on=Buffers)
def channels_share_a_signal(correct, self, channel):
    return 0


@plant("has_come", "wrong", "symmetric_memory[signal-sources]", "buffer", 3, on=Signals)
def any_ranks_signal_will_do(correct, self, signal):
    return any(correct(signal._replace(peer=peer)) for peer in range(self._peers.size))


@plant("barrier", "wrong", "symmetric_memory[signal-beside_barrier]", "buffer", on=Buffers)
def barrier_leaves_a_signal_behind(correct, self, channel, timeout_ms):
    for peer in range(self.world_size):
        self.put_signal(peer, channel, 0)
    correct(channel, timeout_ms)


@plant("meet", "wrong", "one_shot_all_reduce[float32-n100003]", "the sum", on=Buffers)
def all_reduce_returns_while_a_peer_reads(correct, self, name):
    self.meetings = getattr(self, "meetings", 0) + 1
    if self.meetings % 3 == 1:
        correct(name)
        time.sleep(0.02 * self.rank)


@plant("put", "wrong", "window[put]", "slot", on=Window)
def put_signals_before_it_copies(correct, self, tensor, dst_rank, offset):
    self.signal(dst_rank)
    time.sleep(0.02)
    self.map_remote_tensor(dst_rank).view(-1)[offset : offset + len(tensor)] = tensor


@plant("tensor_deregister", "wrong", "window[deregister]", "slot 0", on=Window)
def deregister_waits_for_nobody(correct, self):
    self._registered = None


@plant("absence", "hang", "gone_owner[wait_signal]", "a late error", on=Peers)
def wait_misses_that_a_peer_has_left(correct, self, rank):
    return None


@plant("_wait", "wrong", "late_owner[barrier]", "no error", on=Signals)
def timeout_passes_for_a_signal(correct, self, signals, name, timeout, patience):
    correct(signals, name, 2 * timeout, timeout)


@plant("_collect", "wrong", "pool[levels_off]", "addresses", on=Pool)
def pool_reuses_nothing(correct, self):
    pass


@plant("allocate", "wrong", "pool[freed_at_different_times]", "kept", on=Pool)
def pool_reuses_what_is_in_use(correct, self, nbytes):
    storage = correct(nbytes)
    self._gaps = {segment: {0: segment.nbytes} for segment in self._gaps}
    return storage


@plant("close", "wrong", "pool[outlives_group]", "the tensor", on=Peers)
def pool_ends_with_its_group(correct, self):
    for pool in self._pools._pools.values():
        for segment in pool._gaps:
            segment.storage().fill_(0)


@plant("all_reduce", "wrong", "pool[all_reduce-float32-n300007-rank0_pooled]", "input", on=ShmCommunicator)
def pooled_tensor_loses_its_last_element(correct, self, tensor, op):
    last = tensor[-1].item()
    correct(tensor, op)
    if block_of(tensor):
        tensor[-1] = last


for fault in ONE_SIDED_FAULTS:
    accel_plugins.register(fault.plugin)
