"""Ctrl-C at any moment, and calls from signal handlers."""

import contextlib
import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from losing_ranks import meet
from ranks import IN_PYTHON, run_ranks
from sim_ranks import run_on
from timing import soon
from toy_backends import TransferOnly, store, toy

everywhere = pytest.mark.parametrize("backend", ["shm", "relay"])


def connect(rank):
    """A signal during the first message's connecting would find nothing started."""
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
    meet("connected", rank, range(2))


def press_ctrl_c_soon():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    soon(0.2, os.kill, os.getpid(), signal.SIGINT)


@everywhere
@pytest.mark.parametrize("call", ["queued all_reduce", "recv"])
def test_an_interrupted_call_never_runs_later(backend, call):
    def main(rank, size):
        tensor = torch.full([1], rank + 1.0)
        connect(rank)
        if rank == 0:
            earlier = dist.all_reduce(first := torch.ones(1), async_op=True)
            press_ctrl_c_soon()
            with pytest.raises(KeyboardInterrupt):
                dist.recv(tensor, 1) if call == "recv" else dist.all_reduce(tensor)
            store().set("interrupted", "")
            with pytest.raises(dist.DistBackendError, match="interrupted half way"):
                dist.barrier()
            assert call == "recv" or (earlier.wait() and first.item() == 2)
        else:
            store().wait(["interrupted"])
            with pytest.raises(dist.DistBackendError):
                dist.all_reduce(torch.ones(1))
                dist.send(tensor, 0) if call == "recv" else dist.all_reduce(tensor)
                dist.barrier()
        store().set(f"failed{rank}", ""), store().wait(["failed0", "failed1"])
        dist.destroy_process_group()
        return tensor.item()

    assert run_ranks(main, 2, backend) == [1, 2]


def test_an_interrupted_receive_raises_only_once_nothing_can_write_to_its_buffer():
    aborted = []

    class SlowToAbort(TransferOnly):
        def abort(self):
            time.sleep(0.5)
            self.inner.abort()
            aborted.append(self.group.channel)

    def main(rank, size):
        connect(rank)
        if rank == 0:
            return store().wait(["interrupted"])
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            dist.recv(torch.ones(1), 0)
        seen = list(aborted)
        store().set("interrupted", "")
        return seen

    assert "p2p" in run_ranks(main, 2, "toy", plugins=[toy(SlowToAbort, abort=True, independent_p2p=True)])[1]


@contextlib.contextmanager
def interrupt_at(moment):
    """Raise at the n-th place in the SDK where a signal's handler could run: at a call, or after one."""
    seen = 0

    def profile(frame, event, argument):
        nonlocal seen
        if event in ("call", "c_return") and "/accel_" in frame.f_code.co_filename:
            seen += 1
            if seen == moment:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


CALLS = {
    "blocking": lambda tensor, group: dist.all_reduce(tensor, group=group),
    "callback": lambda tensor, group: (
        dist.all_reduce(tensor, group=group, async_op=True).get_future().then(lambda _: None).wait()
    ),
    "message": lambda tensor, group: [
        work.wait() for work in (group.recv([tensor], 0, 0), group.send([tensor + 1], 0, 0))
    ],
}


@pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="this Python can raise between taking a lock and entering its `with`"
)
@pytest.mark.parametrize(
    ("backend", "call"),
    [
        *(("shm", call) for call in CALLS),
        *(pytest.param(b, c, marks=pytest.mark.slow) for b in ("relay", "simccl") for c in CALLS),
    ],
)
def test_after_ctrl_c_at_every_moment_the_group_works_or_says_why_and_can_be_destroyed(backend, call):
    def main(rank, device):
        moment, group = 0, None
        while True:
            if group is None:
                group = dist.new_group(timeout=timedelta(seconds=200))
                CALLS[call](torch.ones(1, device=device), group)
            try:
                with interrupt_at(moment := moment + 1):
                    CALLS[call](torch.ones(1, device=device), group)
                return moment
            except KeyboardInterrupt:
                pass
            try:
                total = torch.ones(1, device=device)
                assert CALLS["callback"](total, group) is None and total.item() == 1
            except RuntimeError as error:
                assert "interrupted half way" in str(error) or "a sim stream failed" in str(error)
            if moment % 2 or call == "message" or group._get_backend(torch.device(device)).get_error().value:
                group = dist.destroy_process_group(group)

    assert (
        run_on(backend, main, 1, env=IN_PYTHON if call == "blocking" else {})[0] > 15
    )  # C++ has no such moments


@everywhere
@pytest.mark.parametrize("in_handler", ["send", "wait", "destroy"])
def test_a_call_in_a_handler_that_interrupts_a_receive_works_or_is_refused_at_once(backend, in_handler):
    def main(rank, size):
        def handler(number, frame):
            try:
                {
                    "send": lambda: dist.send(torch.ones(1), 1, tag=5),
                    "wait": lambda: store().set("handled", "") or other.wait(),
                    "destroy": dist.destroy_process_group,
                }[in_handler]()
                outcomes.append("worked")
            except RuntimeError as error:
                outcomes.append(str(error))
            store().set("handled", "")

        connect(rank)
        if rank == 1:
            store().wait(["handled"])
            with contextlib.suppress(dist.DistBackendError):
                dist.send(torch.ones(1), 0, tag=6), dist.send(torch.full([1], 7.0), 0)
            return store().wait(["done"])
        outcomes, other = [], dist.irecv(torch.ones(1), 1, tag=6)
        signal.signal(signal.SIGALRM, handler)
        soon(0.2, os.kill, os.getpid(), signal.SIGALRM)
        with pytest.raises(dist.DistBackendError) if in_handler == "destroy" else contextlib.nullcontext():
            dist.recv(received := torch.zeros(1), 1)
            assert received.item() == 7
        store().set("done", "")
        return outcomes[0]

    start = time.monotonic()
    outcome = run_ranks(main, 2, backend, group_timeout=100)[0]
    assert outcome == "worked" or (in_handler != "destroy" and "as by a signal handler" in outcome)
    assert time.monotonic() - start < 100, "it ended only at the group's timeout"
