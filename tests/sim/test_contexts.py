"""The current device belongs to a thread, touching a device makes a context, and streams come from a pool."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sim_ranks import in_sim_process


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@in_sim_process
def test_work_on_a_device_makes_a_context_there_and_nowhere_else():
    torch.sim.current_stream(1)
    assert torch.sim.contexts() == []
    weight = torch.ones(4, device="sim:1", requires_grad=True)
    weight.relu().sum().backward()
    assert weight.grad.tolist() == [1] * 4
    assert (torch.sim.contexts(), torch.sim.current_device()) == ([1], 0)
    torch.empty(1, device="sim")
    assert torch.sim.contexts() == [0, 1]


@in_sim_process
def test_a_new_thread_is_on_device_0_and_may_query_and_wait_without_a_context_there():
    torch.sim.set_device(1)
    assert torch.sim.contexts() == [1]
    stream = torch.Stream()
    event = stream.record_event()
    for call in (event.query, event.synchronize, stream.query, stream.synchronize):
        in_new_thread(call)
    assert (in_new_thread(torch.sim.current_device), torch.sim.current_device()) == (0, 1)
    assert torch.sim.contexts() == [1]


@pytest.mark.parametrize("call", ["destroy", "enter_stream", "record", "wait", "synchronize_device"])
@in_sim_process
def test_some_calls_end_by_setting_the_threads_previous_device(call):
    def enter_stream():
        with stream:
            pass

    torch.sim.set_device(1)
    stream = torch.Stream()
    events = [stream.record_event()]
    calls = {
        "destroy": events.clear,
        "enter_stream": enter_stream,
        "record": lambda: events[0].record(stream),
        "wait": lambda: stream.wait_event(events[0]),
        "synchronize_device": lambda: torch.sim.synchronize(1),
    }
    in_new_thread(lambda: (torch.sim.set_device(1), call == "destroy" or calls[call]()))
    assert torch.sim.contexts() == [1]
    in_new_thread(calls[call])
    makes_context = call in ("destroy", "enter_stream") or torch.__version__ < (2, 14)
    assert torch.sim.contexts() == ([0, 1] if makes_context else [1])


@in_sim_process
def test_each_device_and_priority_has_32_streams_that_take_turns():
    first = [torch.Stream("sim:0") for _ in range(32)]
    urgent = [torch.Stream("sim:0", priority=-1) for _ in range(33)]
    torch.Stream("sim:1")
    assert [torch.Stream("sim:0") for _ in range(32)] == first
    assert urgent[32] == urgent[0]
    assert len({*first, *urgent, torch.sim.default_stream()}) == 65
