"""Work on a stream is deferred, and every missing dependency shows.

An overdue task starts unasked, so a process that stalls for 50 ms can get the right value by luck. A test
that expects a wrong one therefore has several tries.
"""

import threading
import time

import pytest
import torch

from sim_ranks import in_sim_process

TRIES = range(5)


def zeros():
    return torch.zeros(4).to("sim")


@in_sim_process
def test_querying_does_not_run_the_queue():
    def finished_by_polling():
        zeros().add_(1)
        event = torch.accelerator.current_stream().record_event()
        return any(event.query() or torch.accelerator.current_stream().query() for _ in range(20))

    assert not all(finished_by_polling() for _ in TRIES)


@in_sim_process
def test_work_that_nobody_waits_for_still_runs():
    ran = threading.Event()
    torch.sim.launch(ran.set)
    assert ran.wait(30)


@pytest.mark.parametrize("schedule", ["lazy", "side_first"])
@in_sim_process
def test_a_consumer_must_wait_for_its_producer(schedule):
    def consume(waits):
        tensor, side = zeros().add_(1), torch.Stream()
        if waits:
            side.wait_stream(torch.accelerator.current_stream())
        with side:
            return (tensor * 2).tolist()

    with torch.sim.schedule(schedule):
        assert consume(waits=True) == [2] * 4
        assert [0] * 4 in (consume(waits=False) for _ in TRIES)


@in_sim_process
def test_the_schedule_decides_a_race_with_a_side_stream():
    def race():
        tensor = zeros().add_(1)
        with torch.Stream():
            tensor.mul_(5)
            torch.sim.launch(lambda view: view.add_(10), tensor)
        return tensor.cpu()[0].item()

    assert 1 in (race() for _ in TRIES)
    with torch.sim.schedule("side_first"):
        assert 11 in (race() for _ in TRIES)


@in_sim_process
def test_the_next_allocation_poisons_freed_memory_unless_its_other_stream_is_recorded():
    def read_after_free(records):
        source, target, side = zeros(), zeros(), torch.Stream()
        with side:
            target.copy_(source)
        if records:
            source.record_stream(side)
        del source
        torch.empty(1, device="sim")
        torch.accelerator.current_stream().wait_stream(side)
        return target.cpu()

    assert read_after_free(records=True).tolist() == [0] * 4
    assert any(read_after_free(records=False).isnan().all() for _ in TRIES)


@in_sim_process
def test_a_late_write_to_freed_memory_lands_in_the_next_tensor():
    def next_tensor():
        target, side = zeros(), torch.Stream()
        with side:
            target.fill_(7)
        del target
        bystander = zeros()
        side.synchronize()
        return bystander.tolist()

    assert [7] * 4 in (next_tensor() for _ in TRIES)


@in_sim_process
def test_a_future_orders_its_callback_and_its_reader():
    future = torch.futures.Future(devices=["sim:0"])
    doubled = future.then(lambda done: done.value() * 2)
    with torch.Stream():
        future.set_result(zeros().add_(3))
    assert doubled.wait().tolist() == [6] * 4


@in_sim_process
def test_a_failure_is_raised_once_by_whoever_waits_for_it():
    side = torch.Stream()
    with side:
        torch.sim.launch(lambda: 1 / 0)
    torch.accelerator.current_stream().wait_stream(side)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        zeros()
    torch.accelerator.synchronize()
    zeros().index_fill_(0, torch.tensor([9]).to("sim"), 1)
    with pytest.raises(IndexError):
        torch.accelerator.synchronize()


@in_sim_process
def test_streams_that_wait_for_each_other_through_the_host_both_run():
    rendezvous = threading.Barrier(2, timeout=30)
    with torch.Stream():
        torch.sim.launch(rendezvous.wait)
    torch.sim.launch(rendezvous.wait)
    torch.accelerator.current_stream().synchronize()
    assert not rendezvous.broken


@in_sim_process
def test_events_time_the_stream():
    start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    torch.sim.launch(lambda: time.sleep(0.02))
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 20


@in_sim_process
def test_a_full_queue_blocks_the_host():
    ran = []
    for count in range(3000):
        torch.sim.launch(lambda: ran.append(None))
        assert count - len(ran) <= 1024


@in_sim_process
def test_the_suite_keeps_a_device_without_schedules_busy():
    from accel_plugins.conformance.cases.collectives.streams import _keep_busy

    del torch.sim.schedules
    start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    _keep_busy(torch.device("sim:0"))
    start.record()
    _keep_busy(torch.device("sim:0"))
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0.5
