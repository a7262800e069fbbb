"""gloo under other names, with declarations that are wrong in one way each, and some cases of a vendor's."""

import os
import signal
import threading

import torch
import torch.distributed as dist

import accel_plugins
from accel_plugins import Capabilities, Case, KnownFault, NativePlugin, Support


def register_gloo_as(name):
    dist.Backend.register_backend(name, dist.ProcessGroupGloo, devices=["cpu"])


register_gloo_as("unplugged")


class Alias(NativePlugin):
    device_type = "cpu"
    default_for_device = False
    environment = ("LOCAL_RANK",)

    def load(self):
        register_gloo_as(self.name)

    def versions(self):
        return {"library": "2.1"}


@accel_plugins.register
class Boastful(Alias):
    name = "boastful"
    capabilities = Capabilities(ops={"all_reduce": Support()}, supports_coalescing=True)


@accel_plugins.register
class Modest(Alias):
    name = "modest"
    capabilities = Capabilities(
        known_faults=[
            KnownFault(cases="all_reduce[float32-sum-n1]", summary="Long since fixed."),
            KnownFault(
                cases="bool and sum and reduce", summary="Still there.", versions={"library": ">=2,<3"}
            ),
            KnownFault(cases="bool and sum and all_reduce", summary="Of old.", versions={"library": "<2"}),
        ],
    )


@accel_plugins.register
class Stillborn(Alias):
    name = "stillborn"

    def load(self):
        dist.Backend.register_backend(self.name, lambda *_: 1 / 0, devices=["cpu"])


def cases(setting):
    for number in range(5):
        yield Case(op="dying", variant=f"number{number}", run=_die)
    yield Case(op="stuck", variant="rank1", run=_stick)
    yield Case(op="flaky", variant="third_time", run=_fail_the_third_time)
    yield Case(op="sound", variant="sum", run=_sum)


def _die(context):
    if context.rank == 1:
        print("the firmware says no")
        os.kill(os.getpid(), signal.SIGSEGV)


def _stick(context):
    if context.rank == 1:
        threading.Event().wait()


def _fail_the_third_time(context):
    runs = context.process.state["runs"] = context.process.state.get("runs", 0) + 1
    assert runs != 3, "a bit flipped"


def _sum(context):
    tensor = torch.ones(3)
    dist.all_reduce(tensor)
    context.expect_equal("tensor", tensor, torch.full((3,), float(context.size)))
