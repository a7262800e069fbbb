"""Capture and replay on the sim device, and CUDA's errors."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sim_ranks import in_sim_process


def zeros():
    return torch.zeros(4).to("sim")


@in_sim_process
def test_captured_work_runs_only_at_each_replay():
    tensor, calls = zeros(), []
    with torch.sim.graph() as graph:
        tensor.add_(1)
        torch.sim.launch(lambda view: calls.append(view[0].item()), tensor)
    torch.sim.synchronize()
    assert (tensor.tolist(), calls) == ([0] * 4, [])
    graph.replay()
    graph.replay()
    assert (tensor.tolist(), calls) == ([2] * 4, [1, 2])


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch has no device-neutral graphs")
@in_sim_process
def test_torchs_own_graph_captures_and_can_be_reset():
    tensor, stream, graph = zeros(), torch.Stream(), torch.accelerator.Graph()
    with pytest.raises(RuntimeError, match="not on the default stream"):
        graph.capture_begin()
    for step, expected in (1, 1), (10, 11):
        with stream, graph:
            assert stream.is_capturing()
            assert not torch.sim.default_stream().is_capturing()
            tensor.add_(step)
        assert not stream.is_capturing()
        graph.replay()
        assert tensor.tolist() == [expected] * 4
        graph.reset()
    with pytest.raises(RuntimeError, match="no successful capture"):
        graph.replay()


@in_sim_process
def test_operators_that_choose_their_outputs_and_pinned_copies_are_captured():
    def compute(values):
        picked = values.relu()[values.argsort()]
        return torch.gather(picked, 0, values.argsort(), out=values.new_empty(0)) + picked.flip(0)

    source, target = torch.zeros(4).pin_memory(), torch.zeros(4).pin_memory()
    with torch.sim.graph() as graph:
        target.copy_(compute(source.to("sim", non_blocking=True)), non_blocking=True)
        noise = torch.rand(4, device="sim")
    noises = []
    for values in [3.0, -1, 2, 5], [-4.0, 8, 1, 0]:
        source.copy_(torch.tensor(values))
        graph.replay()
        noises.append(noise.tolist())
        assert target.tolist() == compute(source).tolist()
    assert noises[0] != noises[1]


@in_sim_process
def test_a_graph_keeps_its_memory_and_its_functions_until_it_is_dropped():
    def kernel(view):
        view.fill_(7)

    stream, alive = torch.Stream(), weakref.ref(kernel)
    with torch.sim.graph(stream) as graph:
        torch.sim.launch(kernel, scratch := torch.empty(4, device="sim"))
        result = scratch + 1
    del scratch, kernel
    with stream:
        bystander = zeros()
        graph.replay()
        assert (result.tolist(), bystander.tolist()) == ([8] * 4, [0] * 4)
    del graph
    assert alive() is None


@pytest.mark.parametrize("schedule", ["lazy", "side_first"])
@in_sim_process
def test_a_stream_joins_by_waiting_and_its_branch_runs_beside_the_others(schedule):
    tensor, side, meeting = zeros(), torch.Stream(), threading.Barrier(2, timeout=30)
    with torch.sim.graph() as graph:
        tensor.add_(1)
        side.wait_stream(torch.sim.current_stream())
        with side:
            tensor.mul_(3)
            torch.sim.launch(meeting.wait)
        torch.sim.launch(meeting.wait)
        torch.sim.current_stream().wait_stream(side)
        tensor.add_(1)
    with torch.sim.schedule(schedule):
        graph.replay()
        graph.replay()
        assert tensor.tolist() == [16] * 4


@in_sim_process
def test_a_broken_rule_raises_and_spoils_the_capture_but_not_the_stream():
    stream, side, tensor = torch.Stream(), torch.Stream(), zeros()
    earlier = stream.record_event()
    mistakes = [
        ("StreamCaptureIsolation", lambda: stream.wait_event(earlier)),
        ("StreamCaptureIsolation", lambda: stream.wait_stream(side)),
        ("StreamCaptureImplicit", lambda: torch.sim.default_stream().wait_stream(stream)),
        ("CapturedEvent", lambda: stream.record_event().query()),
        ("CapturedEvent", lambda: stream.record_event().synchronize()),
        *(
            ("StreamCaptureUnsupported", call)
            for call in (stream.query, stream.synchronize, torch.sim.synchronize, tensor.cpu, tensor.nonzero)
        ),
        ("StreamCaptureUnsupported", lambda: tensor[0].item()),
    ]

    def capture(error, mistake):
        with torch.sim.graph(stream, "relaxed"):
            with pytest.raises(RuntimeError, match=f"cudaError{error}"):
                mistake()
            with pytest.raises(RuntimeError, match="Invalidated"):
                torch.sim.launch(print)

    for error, mistake in mistakes:
        with pytest.raises(RuntimeError, match=f"Invalidated.*cudaError{error}"):
            capture(error, mistake)
    with stream:
        assert tensor.add_(1).tolist() == [1] * 4


@in_sim_process
def test_a_branch_must_be_joined_and_a_captured_event_is_useless_afterwards():
    stream, side, tensor, event = torch.Stream(), torch.Stream(), zeros(), torch.Event()

    def capture():
        with torch.sim.graph(stream):
            side.wait_event(stream.record_event(event))
            stream.wait_stream(side)
            with side:
                tensor.add_(1)

    with pytest.raises(RuntimeError, match="Unjoined"):
        capture()
    for use in event.query, event.synchronize, lambda: side.wait_event(event):
        with pytest.raises(RuntimeError, match="CapturedEvent"):
            use()
    stream.record_event(event).synchronize()
    assert tensor.tolist() == [0] * 4


@in_sim_process
def test_the_modes_of_the_capture_and_of_the_thread_decide_whether_a_query_is_allowed():
    event, modes = torch.sim.current_stream().record_event(), ("global", "thread_local", "relaxed")

    def query(mode):
        with torch.sim.thread_capture_mode(mode):
            event.query()

    def spoils(capture_mode, who, thread_mode):
        try:
            with torch.sim.graph(capture_error_mode=capture_mode), ThreadPoolExecutor(1) as other:
                query(thread_mode) if who == "own" else other.submit(query, thread_mode).exception()
        except RuntimeError as error:
            return "the capture's mode forbids" in str(error)
        return False

    cases = [(capture, who, thread) for capture in modes for who in ("own", "other") for thread in modes]
    assert [case for case in cases if spoils(*case)] == [
        ("global", "own", "global"),
        ("global", "own", "thread_local"),
        ("global", "other", "global"),
        ("thread_local", "own", "global"),
        ("thread_local", "own", "thread_local"),
    ]
    with pytest.raises(ValueError, match="no capture mode 'local'"):
        query("local")
