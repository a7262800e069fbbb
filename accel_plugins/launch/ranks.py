"""A set of ranks that is started once, called many times, and restarted after a hang or a crash."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from accel_plugins.api.errors import SetupError
from accel_plugins.launch import coordination, worker
from accel_plugins.launch.launched_rank import LaunchedRank
from accel_plugins.launch.process import START_SECONDS, RankProcess
from accel_plugins.launch.reply import Reply
from accel_plugins.launch.target import Target

#: How long the other ranks get once one has failed.
GRACE_SECONDS = 5.0
#: Longer than any call is given, so that a hang is seen as one and not as the backend's timeout.
GROUP_TIMEOUT_SECONDS = 1800.0


class RankFailure(RuntimeError):
    """A rank raised, hung or died. Commands print the message and exit with status 1."""

    def __init__(self, replies: Sequence[Reply]) -> None:
        self.replies = replies
        # A death explains the errors of the others, and an error explains their hangs.
        for status in ("died", "raised", "hung"):
            if culprits := [reply for reply in replies if reply.status == status]:
                others = [f"rank {reply.rank} {reply.summary}" for reply in culprits[1:]]
                super().__init__("\n".join([str(culprits[0]), *others]))
                break


class Ranks:
    """Use it in a ``with`` block; no process outlives that, or this process.

    In an ``--in-process`` run it starts and ends no process. A start then only makes new groups.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.running = False
        #: Modules to import once for all restarts. They must touch no device and start no thread.
        self.preload: list[str] = []
        #: Schedule the ranks for the most calls a second. Not for a command that measures latency.
        self.prefers_throughput = False
        #: When ``init_process_group`` counts as hung.
        self.init_seconds = START_SECONDS
        self._processes: list[RankProcess] = []
        self._launched = LaunchedRank.current
        self._folder: Path | None = None
        self._coordinator = self._new_coordinator()

    @property
    def in_process(self) -> bool:
        return self._launched is not None

    @property
    def lost(self) -> bool:
        """Whether a rank of an ``--in-process`` run has hung or died, so that no more calls can be made."""
        return self._launched is not None and self._launched.abandoned

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_processes()
        self._coordinator.leave()

    def retarget(self, target: Target) -> None:
        """Use another target from the next ``start``, importing torch anew only if its variables differ."""
        self.kill()
        old, self.target = self.target, target
        if (old.world_size, old.environment) != (target.world_size, target.environment):
            self._close_processes()
            self._coordinator = self._new_coordinator()

    def start(self, group_timeout: float | None = GROUP_TIMEOUT_SECONDS) -> None:
        """Start fresh ranks, each with its device bound and, unless ``group_timeout`` is ``None``, a group.

        :raises SetupError: If a rank finds that the backend can't be used here.
        :raises RankFailure: If a rank fails in any other way.
        """
        self.kill()
        if self.lost:
            raise SetupError("a rank has hung or died, and --in-process never restarts one.")
        values(self.stop(self.init_seconds) if self.in_process else [])
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="accel-plugins-"))
            for rank, variables in self._coordinator.environments().items():
                own = self.target.environment_of(rank)
                environment = own | variables
                if self._launched:
                    self._launched.set_environment(environment)
                else:
                    self._processes.append(RankProcess(rank, environment, self._folder))
        for process in self._processes:
            if self.prefers_throughput:
                process.stop_preempting()
            process.start(self.preload)
        self.running = True
        arguments = (self.target, self._coordinator.new_rendezvous(self._folder))
        replies = self._exchange((f"{worker.__name__}:join", arguments), START_SECONDS, GRACE_SECONDS)
        if group_timeout is not None and not any(reply.troubled for reply in replies):
            replies = self.call(f"{worker.__name__}:make_group", group_timeout, timeout=self.init_seconds)
        if any(reply.troubled for reply in replies):
            self.kill()
        values(replies)

    def call(
        self, function: str, *arguments: Any, timeout: float, grace: float = GRACE_SECONDS
    ) -> list[Reply]:
        """Call ``"module:function"`` as ``function(Rank, *arguments)`` on all ranks, started if need be.

        :param grace: How long the others may still take once one rank has raised or died.
        :return: The replies in rank order. If any rank hung or died, all have been ended.
        """
        if not self.running:
            self.start()
        return self._exchange((f"{worker.__name__}:call", (function, arguments)), timeout, grace)

    def call_privately(self, function: str, *arguments: Any, timeout: float) -> Any:
        """As ``call``, but return the value of this command's own first rank. It may hold code."""
        request = f"{worker.__name__}:call", (function, arguments)
        kept: list[Any] = []
        values(self._exchange(request, timeout, GRACE_SECONDS, kept))
        return kept[0]

    def stop(self, timeout: float = 60) -> list[Reply]:
        """Have the ranks destroy their group and exit. A reply is ``returned`` for exit status 0."""
        if self.in_process:
            self.running = False
            return [] if self.lost else self._exchange((f"{worker.__name__}:leave", ()), timeout, timeout)
        for process in self._processes:
            process.ask_to_exit()
        deadline = time.monotonic() + timeout
        replies = [process.await_exit(max(deadline - time.monotonic(), 0.1)) for process in self._processes]
        self.kill()
        return self._coordinator.share(replies, timeout) if replies else []

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        self.running = False

    def _exchange(
        self, request: tuple[str, Any], timeout: float, grace: float, kept: list[Any] | None = None
    ) -> list[Reply]:
        """:param kept: Gets the values, which the other commands are then not told."""
        processes: Sequence[RankProcess | LaunchedRank] = (
            [self._launched] if self._launched else self._processes
        )
        if self._launched:
            self._launched.abandoned = True  # until it has answered, for the command may be interrupted
        for process in processes:
            process.send(request)
        replies = self._collect(processes, timeout, grace)
        if kept is not None:
            kept += [reply.value for reply in replies]
            replies = [replace(reply, value=None) for reply in replies]
        replies = self._coordinator.share(replies, timeout)
        if any(reply.status in ("hung", "died") for reply in replies):
            self.kill()
        elif self._launched:
            self._launched.abandoned = False
        return replies

    def _collect(
        self, processes: Sequence[RankProcess | LaunchedRank], timeout: float, grace: float
    ) -> list[Reply]:
        started = time.monotonic()
        deadline = started + timeout
        replies: dict[int, Reply] = {}
        waiting = processes
        while waiting and time.monotonic() < deadline:
            ready = wait([end for process in waiting for end in process.waitables], timeout=0.1)
            for process in waiting:
                if any(end in ready for end in process.waitables):
                    replies[process.rank] = process.receive()
            waiting = [process for process in waiting if process.rank not in replies]
            here = any(reply.troubled for reply in replies.values())
            if (here or not ready) and self._coordinator.in_trouble(here):
                deadline = min(deadline, time.monotonic() + grace)
        waited = time.monotonic() - started
        return [replies.get(process.rank) or process.give_up(waited) for process in processes]

    def _new_coordinator(self) -> coordination.Coordinator:
        if self.target.placement is None:
            return coordination.OneHost(self.target.world_size)
        return coordination.launched(self.target.placement)

    def _close_processes(self) -> None:
        for process in self._processes:
            process.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._processes, self._folder, self.running = [], None, False


def values(replies: Sequence[Reply]) -> list[Any]:
    """Return what each rank returned, or raise for the ranks that didn't."""
    for reply in replies:
        if reply.status == "unusable":
            raise SetupError(reply.summary)
    if any(reply.status != "returned" for reply in replies):
        raise RankFailure(replies)
    return [reply.value for reply in replies]


def run_on_ranks(function: str, arguments: Sequence[Any], target: Target, timeout: float) -> list[Any]:
    """Call ``"module:function"`` as ``function(Rank, *arguments)`` on fresh ranks with a default group.

    :return: Each rank's result. Under a launcher every copy of the command gets them all.
    :raises RankFailure: If a rank raises, dies, or takes longer than ``timeout`` seconds.
    """
    with Ranks(target) as ranks:
        results = values(ranks.call(function, *arguments, timeout=timeout))
        ranks.stop()
    return results
