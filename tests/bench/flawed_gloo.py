"""Registers ``flawed``: gloo under another name, with a planted flaw in some calls."""

import os
import time

import torch.distributed as dist

dist.Backend.register_backend("flawed", dist.ProcessGroupGloo, devices=["cpu"])


def plant(name, group_position, flaw):
    sound = getattr(dist, name)

    def call(*arguments):
        result = sound(*arguments)
        if dist.get_backend(arguments[group_position]) == "flawed":
            flaw(arguments[0])
        return result

    setattr(dist, name, call)


def corrupt_last_element(tensor):
    if dist.get_rank() == 1:
        tensor[-1] += 1


def refuse(tensor):
    raise RuntimeError("no broadcast on this card")


def crash(tensor):
    if dist.get_rank() == 1:
        os.abort()


plant("all_reduce", 2, corrupt_last_element)
plant("broadcast", 2, refuse)
plant("reduce", 3, crash)

sound_batch = dist.batch_isend_irecv


def batch_with_slow_link(operations):
    if {dist.get_rank(), operations[0].peer} == {0, 2}:
        time.sleep(0.2)
    return sound_batch(operations)


dist.batch_isend_irecv = batch_with_slow_link
