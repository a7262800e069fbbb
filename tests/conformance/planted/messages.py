"""Faults of point-to-point calls."""

import os
import threading
from datetime import timedelta
from types import SimpleNamespace

import torch

from accel_plugins.bridge.work import EngineWork
from conformance.planted.calls import block_for_ever
from conformance.planted.planting import finished, plant

BLOCKING = SimpleNamespace(asyncOp=False, timeout=timedelta(0))


def in_batch(backend):
    return threading.get_ident() in backend._open


@plant("send", "wrong", "batch_isend_irecv[float32-n5x3-halo]", "is 0.0")
def sends_zeros_in_a_batch(correct, self, tensors, peer, tag):
    return correct([torch.zeros_like(tensors[0])] if in_batch(self) else tensors, peer, tag)


@plant("recv", "hang", "batch_isend_irecv[float32-n5x3-receives_first]")
def blocks_on_a_leading_receive(correct, self, tensors, peer, tag):
    if in_batch(self) and not self._open[threading.get_ident()].messages:
        block_for_ever()
    return correct(tensors, peer, tag)


@plant("send", "hang", "batch_isend_irecv[float32-n2097155-halo]")
def stalls_on_large_facing_sends(correct, self, tensors, peer, tag):
    if in_batch(self) and tensors[0].nbytes > 2**22:
        block_for_ever()
    return correct(tensors, peer, tag)


@plant("_message", "wrong", "batch_isend_irecv[float32-n128-tags]", "tag 7[0] is")
def ignores_tags(correct, self, name, tensors, peer, tag):
    return correct(name, tensors, peer, 0)


@plant("send", "crash", "batch_isend_irecv[float32-n5x3-self_send]", "SIGABRT")
def dies_on_a_self_send(correct, self, tensors, peer, tag):
    if peer == self.rank:
        os.abort()
    return correct(tensors, peer, tag)


@plant("_message", "hang", "new_group[first_use-send]", world_size=3)
def needs_bystanders(correct, self, *message):
    if not self._get_sequence_number_for_group():
        finished(self.barrier(BLOCKING))
    return correct(*message)


@plant("_source_rank", "wrong", "send[float32-n128-root0-any_source]", "the source is 1", 3, on=EngineWork)
def always_names_rank_one(correct, self):
    return 1


@plant("_message", "wrong", "batch_isend_irecv[float32-n5x3-many_messages]", "message 0 from")
def delivers_out_of_order(correct, self, name, tensors, peer, tag):
    if name == "send" and in_batch(self):
        work = correct(name, tensors, peer, tag)
        (requests,) = self._open[threading.get_ident()].messages.values()
        requests.insert(0, requests.pop())
        return work
    return correct(name, tensors, peer, tag)
