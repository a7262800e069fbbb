"""A fault is a wrapper round one method of the backend that torch calls, or of the work that it returns."""

import os
from dataclasses import dataclass

import torch

from accel_plugins.bridge.backend import EngineBackend
from accel_shm import Shm


@dataclass(frozen=True)
class Fault:
    plugin: type
    verdict: str
    case: str
    says: str
    world_size: int

    def assert_caught(self, run):
        assert run.setup_error == ""
        (case,) = run.cases
        assert case.verdict == self.verdict, case.message + case.detail
        assert self.says in case.message
        assert run.failed


#: Those that the default level catches, and those of the level ``one-sided``.
FAULTS, ONE_SIDED_FAULTS = [], []


def plant(method, verdict, case, says="", world_size=2, on=EngineBackend, among=FAULTS):
    """Describe a backend in which ``wrapper(correct, self, *arguments)`` replaces the method.

    The case with the id ``case`` must give the ``verdict``, with ``says`` in its message.
    """

    def register(wrapper):
        class Planted(Shm):
            name = wrapper.__name__

            def bind(self, local_rank):
                os.environ["ACCEL_PLUGINS_COMPILED"] = "0"  # the fault is in Python
                correct = getattr(on, method)

                def faulty(self, *arguments, **keywords):
                    return wrapper(correct.__get__(self), self, *arguments, **keywords)

                setattr(on, method, faulty)
                return super().bind(local_rank)

        among.append(Fault(Planted, verdict, case, says, world_size))
        return wrapper

    return register


def finished(work):
    work.wait()
    return work


def as_memory(tensor):
    """What a backend sees that takes the pointer and the count, and ignores the strides."""
    return tensor.as_strided((tensor.numel(),), (1,))


def through(dtype, correct, tensors, options):
    copies = [tensor.to(dtype) for tensor in tensors]
    work = finished(correct(copies, options))
    torch._foreach_copy_(tensors, copies)
    return work
