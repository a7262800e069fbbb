"""The order of futures' callbacks, and what they may do."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from losing_ranks import meet
from ranks import UNCHECKED, run_ranks
from sim_ranks import on_every_backend, run_on
from timing import shorten_timeout
from toy_backends import store, toy


def future(value=1.0, group=None, device="cpu"):
    return dist.all_reduce(torch.tensor([value], device=device), group=group, async_op=True).get_future()


def with_peer_held_back(queue_calls, peer_calls):
    """Rank 0 makes its calls before any can end. ``queue_calls`` returns what it does afterwards."""

    def main(rank, size):
        if rank == 1:
            store().wait(["queued"])
            return peer_calls()
        afterwards = queue_calls()
        store().set("queued", "")
        return afterwards()

    return main


@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_a_callback_is_never_overtaken_however_slow_it_is_and_however_late_the_next_is_attached(backend):
    def queue_calls():
        order, release = [], threading.Event()
        first = future().then(lambda _: (release.wait(), order.append("slow")))
        chained = first.then(lambda _: order.append("chained"))
        second = dist.all_reduce(torch.ones(1), async_op=True)

        def afterwards():
            second.wait()
            late = second.get_future().then(lambda _: order.append("late"))
            time.sleep(0.7)
            assert order == []
            release.set()
            torch.futures.wait_all([chained, late])
            assert order == ["slow", "chained", "late"]

        return afterwards

    run_ranks(
        with_peer_held_back(queue_calls, lambda: [future().wait() for _ in range(2)] and None), 2, backend
    )


def test_callbacks_follow_their_operations_and_not_the_order_of_then():
    def queue_calls():
        order, futures = [], [future() for _ in range(3)]
        attached = [futures[index].then(lambda _, index=index: order.append(index)) for index in (2, 0, 1)]
        return lambda: (torch.futures.wait_all(attached), order)[1]

    main = with_peer_held_back(queue_calls, lambda: [future().wait() for _ in range(3)] and None)
    assert run_ranks(main, 2, "shm")[0] == [0, 1, 2]


def test_a_pending_receive_holds_back_no_collectives_callback():
    def main(rank, size):
        received = dist.irecv(torch.zeros(1), 1 - rank).get_future().then(lambda done: done.value()[0].item())
        assert future().then(lambda done: done.value()[0].item()).wait() == 2
        dist.send(torch.tensor([7.0]), 1 - rank)
        assert received.wait() == 7

    run_ranks(main, 2, "shm")


@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_an_asynchronous_call_returns_at_once_in_a_callback_which_may_wait_for_its_own_callbacks(backend):
    def queue_calls():
        def callback(_):
            inner = future(5.0).then(lambda done: done.value()[0] + 1).then(lambda done: done.value().item())
            dist.send(torch.ones(1), 1)  # the peer takes part in the collective only after this
            return inner.wait()

        return future().then(callback).wait

    def peer_calls():
        future().wait(), dist.recv(torch.ones(1), 0), future(5.0).wait()

    assert run_ranks(with_peer_held_back(queue_calls, peer_calls), 2, backend)[0] == 11


@pytest.mark.parametrize("groups", [1, 2])
def test_a_wait_that_can_never_end_is_an_error_that_says_why(groups):
    def main(rank, size):
        other, attached = dist.new_group() if groups == 2 else None, threading.Event()
        if rank == 1:
            store().wait(["queued"])
            return [future(group=group).wait() for group in (None, other, None, other)] and None
        futures = [future(group=group) for group in (None, other, None, other)]
        waiting = [futures[n].then(lambda _, n=n: attached.wait() and last[1 - n].wait()) for n in (0, 1)]
        last = [each.then(lambda _: "ran") for each in futures[2:]]
        attached.set(), store().set("queued", "")
        with pytest.raises(RuntimeError, match="can run only once the first has returned"):
            torch.futures.wait_all(waiting)
        assert torch.futures.wait_all(last) == ["ran", "ran"]
        return None

    run_ranks(main, 2, "shm")


def test_a_wait_that_the_engine_cannot_see_ends_at_the_groups_timeout():
    def main(rank, size):
        group, attached = dist.new_group(), threading.Event()
        if rank == 1:
            store().wait(["queued"])
            future(group=group).wait(), future(group=group).wait()
            meet("ended", rank, range(size))
            return store().wait(["failed"])
        first = future(group=group).then(lambda _: attached.wait() and torch.futures.wait_all([second]))
        second = (last := future(group=group)).then(lambda _: None)
        attached.set(), store().set("queued", "")
        last.wait()
        meet("ended", rank, range(size))
        shorten_timeout(group, 1)
        with pytest.raises(RuntimeError, match="callback has not returned after 1 s"):
            first.wait()
        return store().set("failed", "")

    run_ranks(main, 2, "shm")


@pytest.mark.parametrize("backend", ["shm", "relay", "toy"])
def test_a_callback_and_the_program_never_pair_their_collectives_silently(backend):
    """The callback's call comes first on rank 1, and the program's on rank 0. Their sizes are the same."""

    def main(rank, size):
        in_callback, in_program = threading.Event(), threading.Event()

        def callback(_):
            rank == 0 and in_program.wait()
            started = future(1.0)
            in_callback.set()
            return started.wait()

        if rank == 1:  # so that rank 0's callback is attached before its operation ends
            store().wait(["attached"])
            if backend == "toy":  # without the check, only the rank that saw the race knows
                return future().wait() and store().wait(["failed"])
        with pytest.raises(RuntimeError, match="order depends on timing") as raised:
            attached = future().then(callback)
            store().set("attached", "") if rank == 0 else in_callback.wait()
            program = future(100.0)
            in_program.set()
            attached.wait(), program.wait()
        store().set("failed", "")
        return str(raised.value)

    message = run_ranks(main, 2, backend, plugins=[toy()], env=UNCHECKED)[0]
    assert backend == "toy" or ("from the program" in message and "from a callback of" in message)


def test_a_callbacks_exception_reaches_its_future_and_no_other():
    def main(rank, size):
        failed = future().then(lambda _: 1 / 0)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            failed.then(lambda done: done.value()).wait()
        assert future().then(lambda done: done.value()[0].item()).wait() == 2

    run_ranks(main, 2, "shm")


def test_on_a_stream_ordered_library_callbacks_run_in_program_order():
    def main(rank, device):
        order = []
        future(device=device).then(lambda _: future(device=device).then(lambda _: order.append("nested")))
        order.append("program")
        return order

    for env in ({}, UNCHECKED):
        assert run_on("simccl", main, env=env) == [["nested", "program"]] * 2


def _hooks():
    """All but ``batched_powerSGD_hook``, which fails an assertion of its own on any backend."""
    from torch.distributed.algorithms.ddp_comm_hooks import (
        debugging_hooks,
        default_hooks,
        post_localSGD_hook,
        powerSGD_hook,
        quantization_hooks,
    )

    def power():
        return powerSGD_hook.PowerSGDState(None, 2, 2, min_compression_rate=0.5)

    def two_stages(state, bucket):
        def again(done):
            return dist.all_reduce(done.value()[0].div_(4), async_op=True).get_future().wait()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    return {
        "two stages": (two_stages, lambda: None),
        "allreduce": (default_hooks.allreduce_hook, lambda: None),
        "fp16": (default_hooks.fp16_compress_hook, lambda: None),
        "bf16": (default_hooks.bf16_compress_hook, lambda: None),
        "fp16 wrapper": (default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook), lambda: None),
        "bf16 wrapper": (default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook), lambda: None),
        "noop": (debugging_hooks.noop_hook, lambda: None),
        "PowerSGD": (powerSGD_hook.powerSGD_hook, power),
        "per tensor": (quantization_hooks.quantization_pertensor_hook, lambda: None),
        "per channel": (quantization_hooks.quantization_perchannel_hook, lambda: None),
        "post local": (
            post_localSGD_hook.post_localSGD_hook,
            lambda: post_localSGD_hook.PostLocalSGDState(None, dist.group.WORLD, 2),
        ),
    }


def _train(rank, device, prepare):
    """``prepare`` is given the wrapped model, and returns the optimizer."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(32, 32) for _ in range(3)]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers).to(device), bucket_cap_mb=0.002
    )
    optimizer, data = prepare(model), torch.Generator().manual_seed(rank)
    for _ in range(5):
        model.zero_grad()
        model(torch.randn(8, 32, generator=data).to(device)).square().mean().backward()
        optimizer and optimizer.step()
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


@on_every_backend
def test_each_of_torchs_hooks_trains_with_several_buckets_as_it_does_one_bucket_at_a_time(backend):
    def main(rank, device):
        def with_hook(hook, state):
            return lambda model: (
                model.register_comm_hook(state, hook) or torch.optim.SGD(model.parameters(), 0.1)
            )

        for name, (hook, state) in _hooks().items():
            if "bf16" in name and not dist.is_nccl_available():
                continue  # DDP refuses these hooks in such a build, whatever the backend
            if name.startswith("per ") and device == "cpu":
                continue  # these take NCCL's value of an all_gather's future, and fail on gloo too
            buckets = set()

            def one_at_a_time(state, bucket, hook=hook, buckets=buckets):
                buckets.add(bucket.index())
                (result := hook(state, bucket)).wait()
                return result

            expected = _train(rank, device, with_hook(one_at_a_time, state()))
            assert len(buckets) > 1 and expected.isfinite().all(), name
            assert torch.equal(_train(rank, device, with_hook(hook, state())), expected), name

    run_on(backend, main)


@pytest.mark.slow
@on_every_backend
def test_the_hook_that_steps_the_optimizer_trains_as_a_separate_step_does(backend):
    def main(rank, device):
        def fused(model):
            model._register_fused_optim(torch.optim.SGD, 0.1)

        expected = _train(rank, device, lambda model: torch.optim.SGD(model.parameters(), 0.1))
        torch.testing.assert_close(_train(rank, device, fused), expected)

    run_on(backend, main)
