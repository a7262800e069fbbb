"""Runs a function on real ranks, forked from a server that has already imported torch."""

import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from datetime import timedelta

import cloudpickle

#: For ``env``. The tests otherwise take the compiled path, unless their own environment says this.
IN_PYTHON = {"ACCEL_PLUGINS_COMPILED": "0"}
COMPILED = {"ACCEL_PLUGINS_COMPILED": "1"}
#: For a test that counts what a Communicator is given.
UNCHECKED = {"ACCEL_PLUGINS_CHECK": "0"}
EAGER = {"ACCEL_PLUGINS_EAGER": "1"}
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch.distributed", "pytest", "cloudpickle"])


def run_ranks(
    function, world_size, backend=None, *, plugins=(), env=None, timeout=120, group_timeout=60, may_die=()
):
    """Call ``function(rank, world_size)`` in each rank, and return the results in rank order.

    ``plugins`` are registered first. With a ``backend`` the default group is made too; without, the function
    finds a rendezvous address in ``INIT_METHOD``. Only ranks in ``may_die`` may exit with a failure status.
    Variables that matter during ``import torch`` need a fresh interpreter instead of ``env``.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, "INIT_METHOD": f"file://{folder}/store", **(env or {})}
        job = cloudpickle.dumps((function, plugins))
        processes = [
            _context.Process(
                target=_rank_main, args=(job, rank, world_size, backend, variables, group_timeout, folder)
            )
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            _wait_for_all(processes, timeout, may_die)
        finally:
            statuses = [process.exitcode for process in processes]
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        outcomes = [_read_outcome(folder, rank) for rank in range(world_size)]
    failures = [f"rank {rank}: {error}" for rank, (error, _) in enumerate(outcomes) if error]
    assert not failures, "\n".join(failures)
    expected = [status if rank in may_die else 0 for rank, status in enumerate(statuses)]
    assert statuses == expected, f"exit statuses (None is still running): {statuses}"
    return [result for _, result in outcomes]


def _wait_for_all(processes, timeout, may_die):
    deadline = time.monotonic() + timeout
    while (running := [p.sentinel for p in processes if p.exitcode is None]) and time.monotonic() < deadline:
        multiprocessing.connection.wait(running, timeout=0.2)
        if any(p.exitcode for rank, p in enumerate(processes) if rank not in may_die):
            deadline = min(deadline, time.monotonic() + 2)


def _read_outcome(folder, rank):
    try:
        with open(f"{folder}/outcome{rank}", "rb") as file:
            return cloudpickle.load(file)
    except FileNotFoundError:
        return None, None


def _rank_main(job, rank, world_size, backend, variables, group_timeout, folder):
    import faulthandler

    import torch
    import torch.distributed as dist

    import accel_plugins

    faulthandler.enable()
    os.environ.clear()
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    error = result = None
    try:
        function, plugins = cloudpickle.loads(job)
        for plugin in plugins:
            accel_plugins.register(plugin)
        if backend:
            dist.init_process_group(
                backend,
                init_method=variables["INIT_METHOD"],
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=group_timeout),
            )
        result = function(rank, world_size)
    except BaseException:
        error = traceback.format_exc()
    with open(f"{folder}/outcome{rank}", "wb") as file:
        cloudpickle.dump((error, result), file)
    if error:
        os._exit(1)
    if backend == "gloo":
        _linger_for_peers(folder, world_size)


def _linger_for_peers(folder, world_size):
    """Stock gloo can leave a peer's last send hanging if this rank exits at once."""
    deadline = time.monotonic() + 2
    paths = [f"{folder}/outcome{rank}" for rank in range(world_size)]
    while not all(map(os.path.exists, paths)) and time.monotonic() < deadline:
        time.sleep(0.01)
