"""One rank's part in a scenario: it sets up a sound group, and then watches calls go wrong on it."""

from __future__ import annotations

import contextlib
import itertools
import os
import pkgutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.api.plugin import Plugin
from accel_plugins.conformance.faults.scenario import Account, Scenario
from accel_plugins.conformance.outcome import Outcome, Verdict
from accel_plugins.launch import Rank
from accel_plugins.support.synchronizing import synchronize

#: How long a backend may take to notice a death, an abort, Ctrl-C or the end of a timeout.
PROMPT_SECONDS = 2.0
#: Long enough for the other ranks to be blocked inside their call.
SETTLE_SECONDS = 0.3


class Unready(Exception):
    """The scenario could not be set up. ``outcome`` is the verdict for the whole case."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True)
class Ending:
    """How a call ended. Times are those of ``time.monotonic``."""

    error: BaseException | None
    started: float
    ended: float

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    def __str__(self) -> str:
        if self.error is None:
            return f"returned after {self.seconds:.1f} s"
        text = " ".join(str(self.error).split())
        return f"raised {type(self.error).__name__} after {self.seconds:.1f} s" + f": {text:.400}" * bool(
            text
        )


class Trial:
    """What a scenario is given on each rank. ``group`` holds every rank, so its ranks are the global ones."""

    group: dist.ProcessGroup
    #: The timeout of ``group``, in seconds.
    timeout: float

    def __init__(self, process: Rank, scenario: Scenario) -> None:
        self.process, self.scenario = process, scenario
        self.rank, self.size, self.device = process.rank, process.world_size, process.device
        self.last_rank = self.size - 1
        self.account = Account()
        self._meetings = itertools.count()

    def tensor(self, count: int, value: float = 1, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((count,), value, dtype=dtype).to(self.device)

    def connect(self, *, outlasts_prompt: bool = False) -> None:
        """Make ``group``, with a timeout as short as this machine and backend allow.

        :param outlasts_prompt: Make it longer than ``PROMPT_SECONDS``, so that a call that merely times
            out is not taken for a prompt reaction.
        """
        with self.setting_up():
            self.process.init_process_group()
            self._sum_ones(None)
            self.exchange()
            start = time.monotonic()
            self._sum_ones(dist.new_group())
            slowest = max(map(float, self.exchange(time.monotonic() - start)))
            self.timeout = round(max(1, 5 * slowest) + outlasts_prompt * (PROMPT_SECONDS + 1), 1)
            group: Any = dist.new_group(timeout=timedelta(seconds=self.timeout))
            self.group = group
            self._sum_ones(group)
        self.exchange()

    def backend_that_claims(self, feature: str) -> Any:
        """Return the world's ``Backend``, or skip the case unless its ``supports_FEATURE`` is true."""
        world: Any = dist.group.WORLD
        with contextlib.suppress(RuntimeError, AttributeError):  # an older torch, or a group with no Backend
            if getattr(backend := world._get_backend(self.device), f"supports_{feature}"):
                return backend
        raise Unready(Outcome("skipped", f"the backend does not claim supports_{feature}"))

    def rehearse(self, call: Callable[[], object]) -> None:
        """Make the call once with nothing wrong, so that a later error can only come from the fault."""
        with self.setting_up():
            call()
            self.synchronize()
        self.exchange()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        try:
            yield
        except Unready:
            raise
        except Exception as error:
            verdict: Verdict = "error" if self.scenario.declared else "unsupported"
            message = f"rank {self.rank} raised {type(error).__name__} before any fault: {error}"
            raise Unready(Outcome(verdict, message, "a sound call failed")) from error

    def exchange(self, value: object = "", ranks: Sequence[int] | None = None) -> list[str]:
        """Wait for these ranks, or all, and return each one's value as text. The backend takes no part."""
        store, meeting = self.process.store, next(self._meetings)
        store.set(f"meeting{meeting}/{self.rank}", str(value))
        keys = [f"meeting{meeting}/{rank}" for rank in ranks or range(self.size)]
        while not store.check(keys):
            time.sleep(0.005)
        return [store.get(key).decode() for key in keys]

    def synchronize(self) -> None:
        synchronize(self.device)

    def attempt(self, call: Callable[[], object], *, once: bool = False) -> Ending:
        """Make a call that may fail.

        One that was only queued on a stream reports its error through a later one, so unless ``once`` is set
        it is then made again.
        """
        error: BaseException | None = None
        started = time.monotonic()
        # A Ctrl-C that the backend held back arrives while its own error is being handled.
        try:
            try:
                call()
                self.synchronize()
                if self.scenario.has_streams and not once:
                    call()
            except Exception as raised:
                error = raised
                time.sleep(0)
        except KeyboardInterrupt as interrupt:
            error = interrupt
        ended = time.monotonic()
        if self.scenario.only_queues and not once and type(error) is RuntimeError:
            error = self._failure_of_group() or error
        return Ending(error, started, ended)

    @contextlib.contextmanager
    def after_settling(self, action: Callable[[], object]) -> Iterator[list[float]]:
        """Run ``action`` on another thread if the block lasts ``SETTLE_SECONDS``. The list gets its time."""
        moment: list[float] = []

        def act() -> None:
            moment.append(time.monotonic())
            action()

        timer = threading.Timer(SETTLE_SECONDS, act)
        timer.daemon = True
        timer.start()
        try:
            yield moment
        finally:
            timer.cancel()

    def breach(self, verdict: Verdict, cause: str, message: str) -> None:
        self.account.breaches.append(Outcome(verdict, f"{cause}: rank {self.rank} {message}", cause))

    def expect_error(
        self,
        ending: Ending,
        kind: type[BaseException] = dist.DistBackendError,
        *,
        by: float | None = None,
        naming: dict[str, str] | None = None,
    ) -> None:
        """Check that a call raised ``kind``, no later than ``by``, with each text of ``naming`` in it."""
        self.account.events.append(str(ending))
        if ending.error is None:
            self.breach("wrong", "no error", str(ending))
        elif by is not None and ending.ended > by:
            self.breach("hang", "a late error", str(ending))
        elif not self.scenario.binding:
            return  # a backend that promises nothing may choose its error's type and words
        elif not isinstance(ending.error, kind):
            self.breach("error", f"not a {kind.__name__}", str(ending))
        elif missing := [what for what, text in (naming or {}).items() if text not in str(ending.error)]:
            self.breach("error", f"the error leaves out {', '.join(missing)}", str(ending))

    def expect_group_to_fail_fast(self) -> None:
        ending = self.attempt(lambda: dist.all_reduce(self.tensor(4), group=self.group))
        if ending.error is None:
            self.breach("wrong", "a failed group takes calls", f"made another call, which {ending}")
        elif ending.seconds > min(PROMPT_SECONDS, 0.9 * self.timeout):
            self.breach("hang", "a failed group is slow to refuse", f"made another call, which {ending}")

    def expect_recovery(self, survivors: Sequence[int]) -> None:
        """Destroy every group, and make a world of the survivors."""
        self.exchange(ranks=survivors)
        dist.destroy_process_group()
        self.process.init_process_group(rank=survivors.index(self.rank), world_size=len(survivors))
        if (total := self._sum_ones(None)) != len(survivors):
            self.breach("wrong", "wrong values", f"summed {total} in a new world of {len(survivors)}")
        self.account.events.append(f"then worked in a new world of {len(survivors)}")
        self.exchange(ranks=survivors)

    def expect_world(self, members: Sequence[int]) -> None:
        """Check that the world is now these of the first ranks, in this order."""
        place, expected = (dist.get_rank(), dist.get_world_size()), (members.index(self.rank), len(members))
        if place != expected:
            self.breach("wrong", "the wrong rank or size", f"has {place} in place of {expected}")
            return
        places = self.tensor(len(members), 0)
        places[place[0]] = self.rank + 1
        dist.all_reduce(places)
        if (found := [round(each) - 1 for each in places.tolist()]) != list(members):
            self.breach("wrong", "wrong values", f"found the ranks {found} in a world of {list(members)}")

    def _failure_of_group(self) -> dist.DistBackendError | None:
        """A device only says that a kernel has failed. The group's next call must say why."""
        time.sleep(SETTLE_SECONDS)
        try:
            dist.all_reduce(self.tensor(1), group=self.group)
        except RuntimeError as error:
            return error if isinstance(error, dist.DistBackendError) else None
        return None

    def _sum_ones(self, group: Any) -> float:
        dist.all_reduce(ones := self.tensor(1), group=group)
        return ones.cpu().item()


def play(process: Rank, scenario: Scenario) -> Account:
    # Staged failures must not overwrite the flight records of a real one.
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = os.path.join(os.devnull, "rank_")
    os.environ.setdefault("ACCEL_PLUGINS_LOST_SECONDS", "10")  # a rank on a loaded host is not lost
    if isinstance(process.plugin, Plugin):  # a trial handles the failures that it stages
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    trial = Trial(process, scenario)
    try:
        pkgutil.resolve_name(scenario.function)(trial, *scenario.arguments)
    except Unready as unready:
        trial.account.unready = unready.outcome
    return trial.account
