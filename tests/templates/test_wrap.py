"""A finished backend, wrapped, does all that the SDK's own do."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from accel_plugins import (
    Capabilities,
    KnownFault,
    SetupError,
    Support,
    WrapPlugin,
    get_communicator,
    scaffold,
)
from ranks import run_ranks
from sim_ranks import run_on_sim
from toy_backends import init

TESTS = str(Path(__file__).parents[1])


class WrappedGloo(WrapPlugin):
    name, device_type, wraps = "wrapped", "cpu", "gloo"


class WrappedOnSim(WrapPlugin):
    name, device_type, wraps = "wrapped", "sim", "flawless"
    observed = Capabilities(ops={"all_gather": Support()}, stream_ordered=True, abort=True)


@pytest.mark.parametrize(
    ("cases", "lost"),
    [
        ("strided and all_reduce", set()),
        ("fsdp2 or (poll and all_reduce)", set()),
        ("int32 and max", {("int32", "max")}),
        ("all_reduce and float32 and not sum", {("float32", "avg")}),
        ("all_reduce[float32-sum-n4099-async-ranks0.2]", {("float32", "sum")}),
        ("all_reduce[float32-sum-n0]", set()),
        (
            "all_reduce and n1048576",
            {("float32", "sum"), ("float32", "avg"), ("int32", "sum"), ("int32", "max")},
        ),
    ],
)
def test_it_is_not_given_what_a_known_fault_may_touch(cases, lost):
    declared = {("float32", "sum"), ("float32", "avg"), ("int32", "sum"), ("int32", "max")}
    supports = [Support(dtypes=[dtype], reduce_ops=[op]) for dtype, op in declared]
    fault = KnownFault(cases=cases, summary="wrong")
    observed = Capabilities(
        ops={"all_reduce": supports},
        known_faults=[fault, replace(fault, cases="sum", versions={"torch": "<2"})],
    )
    capabilities = type("Wrapped", (WrappedGloo,), {"observed": observed})().capabilities
    assert {each for each in declared if not capabilities.find("all_reduce", *each)} == lost


def test_gloo_moves_what_it_does_right_and_the_engine_the_rest():
    def main(rank, size):
        communicator, calls = get_communicator(), []
        gloo = communicator.backend

        class Counting:
            def __getattr__(self, name):
                calls.append(name)
                return getattr(gloo, name)

        communicator.backend = Counting()
        dist.all_reduce(large := torch.ones(1 << 18))
        assert calls == ["allreduce"] and large.unique().item() == 2
        flags = torch.tensor([True, False, True, False])
        dist.all_reduce(flags[::2], async_op=True).get_future().wait()
        assert flags.view(torch.uint8).tolist() == [1, 0, 1, 0]
        dist.all_reduce(short := torch.tensor([300], dtype=torch.int16))
        assert short.item() == 600

    run_ranks(main, 2, "wrapped", plugins=[WrappedGloo])


def test_a_stream_ordered_backend_with_one_collective_and_no_futures_trains():
    def main(rank, size):
        import sim_backends  # noqa: F401
        from accel_plugins import register

        register(WrappedOnSim)
        init("wrapped", rank, size)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to("sim"))
        model(torch.full((1, 2), rank + 1.0).to("sim")).sum().backward()
        return model.module.weight.grad.tolist()

    assert run_on_sim(main, 2) == [[[1.5, 1.5]]] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("wrap",), "needs --wraps"),
        (("ccl", None, "gloo"), "are for no other"),
        (("wrap", None, "shm"), "complete already"),
        (("wrap", None, "nothing"), "no backend 'nothing'"),
        (("wrap", None, "gloo", Path(__file__).with_name("conftest.py")), "sets no `capabilities`"),
    ],
)
def test_a_wrong_request_writes_nothing(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=words):
        scaffold.write_package("acme", *arguments)
    assert not os.listdir()


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", ["gloo", "flawless"])
def test_the_package_passes_with_no_refusal(wrapped, clean_place):
    target = "--device sim --import sim_backends" if wrapped == "flawless" else ""
    observe = (
        f"accel-plugins test --backend flawless {target} --world-size 2 -k n37 --capabilities observed.py"
    )
    observed = "--capabilities observed.py" * bool(target)
    clean_place.run(
        f"""
        {f"{observe} || true" if target else ""}
        accel-plugins new acme --template wrap --wraps {wrapped} {target} {observed}
        pip install ./acme
        accel-plugins test --backend acme --world-size 2 --level all --json report.json \\
            -k "n37 or program or stream or late or fsdp2"
        """,
        PYTHONPATH=TESTS,
        ACCEL_PLUGINS_SIM="2" * bool(target),
    )
    (run,) = json.loads((clean_place.folder / "report.json").read_text())["runs"]
    assert {case["verdict"] for case in run["cases"]} - {"skipped"} == {"pass"}
    assert len(run["cases"]) > 500
