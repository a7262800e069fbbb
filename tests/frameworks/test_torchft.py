"""The real torchft, with its lighthouse on loopback."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from accel_plugins import SetupError
from ranks import run_ranks
from sim_ranks import run_on_sim

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not find_spec("torchft"), reason="torchft is not installed"),
]

TIMEOUT = timedelta(seconds=60)
STEP_OF_DEATH, STEPS_ALONE, STEPS_REUNITED = 3, 2, 3


def train(backend, device, life, lighthouse, signals):
    """Life 0 runs throughout. Life 1 is killed within a step, and life 2 is its replica, started anew."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    from accel_plugins.frameworks.torchft import ProcessGroup

    signals = dist.FileStore(signals)
    signals.set_timeout(4 * TIMEOUT)
    torch.manual_seed(life)
    model = torch.nn.Linear(4, 1).to(device)
    sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    inputs = torch.full([4], 0.25 * (1 + bool(life)), device=device)

    def load(state):
        model.load_state_dict(state["model"])
        sgd.load_state_dict(state["sgd"])

    group = ProcessGroup(backend, TIMEOUT)
    if life == 2:
        signals.wait(["alone"])
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "sgd": sgd.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{min(life, 1)}",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device(device)),
    )
    wrapped, optimizer = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, sgd)
    history, together = [], 0  # of each attempt: how many replicas took part, or 0 if it failed
    while not (life == 2 or 0 in history) or together < STEPS_REUNITED:
        step = manager.current_step()
        optimizer.zero_grad()
        loss = wrapped(inputs).sum()
        replicas = manager.num_participants()
        if life == 1 and history.count(2) == STEP_OF_DEATH:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        gradient = model.weight.grad.clone()
        optimizer.step()
        history.append(replicas if manager.current_step() > step else 0)
        together = together + 1 if history[-1] == 2 else 0
        if history[-1] == 2:
            # In step 0 one replica is still copying the other's weights, and adds zeros.
            assert gradient.tolist() == [[0.375 if step else 0.125] * 4]
        if 0 in history and history[history.index(0) :].count(1) == STEPS_ALONE:
            signals.set("alone", "")
        time.sleep(0.05)
    signals.set(f"done{life}", "")
    signals.wait(["done0", "done2"])
    manager.shutdown()
    group.shutdown()
    return history, manager.current_step(), [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("backend", ["shm", "relay", "simccl"])
def test_a_killed_replica_comes_back_and_heals_to_the_same_weights(backend, tmp_path):
    from torchft.coordination import LighthouseServer

    server = LighthouseServer("127.0.0.1:0", 1, join_timeout_ms=1000, heartbeat_timeout_ms=5000)
    lighthouse = f"http://127.0.0.1:{server.address().rpartition(':')[2]}"

    def main(life, size):
        device = f"sim:{life}" if backend == "simccl" else "cpu"
        return train(backend, device, life, lighthouse, str(tmp_path / "signals"))

    try:
        run = run_on_sim if backend == "simccl" else run_ranks
        (history, *survivor), killed, (_, *healed) = run(main, 3, may_die=[1], timeout=250)
    finally:
        server.shutdown()
    assert killed is None
    failure = history.index(0)
    assert history[failure - 1] == 2 and history[failure:].count(1) >= STEPS_ALONE
    assert healed == survivor


def test_it_reports_each_failure_until_the_next_quorum():
    def main(rank, size):
        from accel_plugins.frameworks.torchft import ProcessGroup

        with pytest.raises(SetupError, match="no plugin provides the backend 'smh'"):
            ProcessGroup("smh")
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        groups = first, second = ProcessGroup("shm"), ProcessGroup("shm")

        def join(quorum):
            def configure_and_add(rank):
                groups[rank].configure(f"127.0.0.1:{store.port}/{quorum}", "replica", rank, 2)
                groups[rank].allreduce([value := torch.ones(1)], dist.AllreduceOptions()).wait()
                return value.item(), groups[rank].errored()

            with ThreadPoolExecutor(2) as threads:
                assert list(threads.map(configure_and_add, range(2))) == [(2, None)] * 2

        assert first.errored() is None
        join(1)
        first.set_timeout(timedelta(seconds=0.2))
        first.allreduce([torch.ones(1)], dist.AllreduceOptions())
        assert "timed out" in str(first.errored())
        assert not first.allreduce([torch.ones(1)], dist.AllreduceOptions()).wait()
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.all_reduce(torch.ones(1), group=first)
        first.set_timeout(TIMEOUT)
        second.abort()
        assert "aborted" in str(second.errored())
        join(2)
        works = [
            group.allreduce([torch.ones(n)], dist.AllreduceOptions()) for n, group in enumerate(groups, 1)
        ]
        assert not any(work.wait() for work in works) and "mismatch" in str(second.errored())
        join(3)
        for group in groups:
            group.shutdown()

    run_ranks(main, 1)
