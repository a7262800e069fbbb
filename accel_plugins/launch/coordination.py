"""Where ranks meet, and how the copies of a command that a launcher started stay in step."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from accel_plugins.api.errors import SetupError
from accel_plugins.launch import wire_format
from accel_plugins.launch.process import START_SECONDS
from accel_plugins.launch.reply import Reply
from accel_plugins.launch.target import Placement
from accel_plugins.support import launcher_variables

if TYPE_CHECKING:
    from torch.distributed import Store

Found = TypeVar("Found")
_SLACK_SECONDS = 60
_STORE_TIMEOUT = timedelta(seconds=START_SECONDS + _SLACK_SECONDS)


@dataclass(frozen=True)
class Rendezvous:
    """The address of an empty store: a file, or a prefix in the launcher's store."""

    name: str
    server: tuple[str, int] | None = None

    def connect(self) -> Store:
        import torch.distributed as dist

        if self.server is None:
            return dist.FileStore(self.name, -1)
        return dist.PrefixStore(self.name, dist.TCPStore(*self.server, timeout=_STORE_TIMEOUT))


class Coordinator(Protocol):
    """Tells ``Ranks`` which ranks this process starts, and keeps it in step with whoever starts the rest."""

    def environments(self) -> dict[int, dict[str, str]]:
        """Return the launcher variables of each rank that this process starts."""

    def new_rendezvous(self, folder: Path) -> Rendezvous: ...

    def in_trouble(self, here: bool) -> bool:
        """Given whether a rank of this process has failed in the current call, say whether any has."""

    def share(self, replies: list[Reply], timeout: float) -> list[Reply]:
        """End a call that was given ``timeout`` seconds, and return every rank's reply."""

    def leave(self) -> None:
        """Get ready for this process to exit."""


class OneHost:
    """This process starts all the ranks. They talk over loopback unless the user has chosen otherwise."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._starts = itertools.count()

    def environments(self) -> dict[int, dict[str, str]]:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        common = {
            "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "LOCAL_WORLD_SIZE": str(self._world_size),
        }
        places = [Placement(rank, rank, self._world_size) for rank in range(self._world_size)]
        return {place.rank: {**common, **_variables(place)} for place in places}

    def new_rendezvous(self, folder: Path) -> Rendezvous:
        return Rendezvous(str(folder / f"store{next(self._starts)}"))

    def in_trouble(self, here: bool) -> bool:
        return here

    def share(self, replies: list[Reply], timeout: float) -> list[Reply]:
        return replies

    def leave(self) -> None:
        pass


class Launched:
    """Each copy of the command keeps one rank. All see the same replies, and so take the same steps."""

    def __init__(self, place: Placement) -> None:
        import torch.distributed as dist

        self._place = place
        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
            raise SetupError("set MASTER_ADDR to the host of rank 0, and MASTER_PORT to a free port on it.")
        self._server = (os.environ["MASTER_ADDR"], launcher_variables.number("MASTER_PORT") or 0)
        try:
            store, *_ = next(dist.rendezvous("env://", place.rank, place.world_size, timeout=_STORE_TIMEOUT))
        except RuntimeError as error:
            raise SetupError(f"the ranks could not meet at MASTER_ADDR and MASTER_PORT: {error}") from error
        self._prefix = f"accel-plugins/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = dist.PrefixStore(self._prefix, store)
        self._call = 0

    def environments(self) -> dict[int, dict[str, str]]:
        return {self._place.rank: _variables(self._place)}

    def new_rendezvous(self, folder: Path) -> Rendezvous:
        return Rendezvous(f"{self._prefix}/ranks{self._call}", self._server)

    def in_trouble(self, here: bool) -> bool:
        return self._store.add(f"trouble{self._call}", int(here)) > 0

    def share(self, replies: list[Reply], timeout: float) -> list[Reply]:
        keys = [f"reply{self._call}/{rank}" for rank in range(self._place.world_size)]
        try:
            self._store.set(keys[self._place.rank], wire_format.dumps(replies[0]))  # type: ignore[arg-type]
            self._store.wait(keys, timedelta(seconds=timeout + _SLACK_SECONDS))
            shared = [wire_format.loads(reply) for reply in self._store.multi_get(keys)]
            self._store.delete_key(f"reply{self._call - 1}/{self._place.rank}")
        except RuntimeError as error:
            raise SetupError(f"lost touch with the command on another rank: {error}") from error
        except ValueError as error:
            raise SetupError(f"another rank's reply in the store can't be read: {error}") from error
        self._call += 1
        return shared

    def agree(self, find: Callable[[], Found]) -> list[Found]:
        """Return what each copy of the command finds. If one can't go on, none does."""
        try:
            mine = Reply(self._place.rank, "returned", find())
        except SetupError as error:
            mine = Reply(self._place.rank, "unusable", summary=f"on {socket.gethostname()}: {error}")
        replies = self.share([mine], START_SECONDS)
        self.leave()
        for reply in replies:
            if reply.status == "unusable":
                raise SetupError(f"rank {reply.rank} {reply.summary}")
        return [reply.value for reply in replies]

    def leave(self) -> None:
        """Keep the store, which may live in rank 0, until everyone has read the last replies."""
        keys = [f"left{self._call}/{rank}" for rank in range(self._place.world_size)]
        with contextlib.suppress(RuntimeError):  # a copy that was interrupted never comes
            self._store.set(keys[self._place.rank], "")
            if self._place.rank == 0:
                self._store.wait(keys, timedelta(seconds=15))

    def finish(self) -> None:
        """Wait until every copy of the command has written all that it will."""
        with contextlib.suppress(RuntimeError):  # a copy that was killed never comes
            for step in ("finished", "gone"):
                keys = [f"{step}/{rank}" for rank in range(self._place.world_size)]
                self._store.set(keys[self._place.rank], "")
                if step == "finished" or self._place.rank == 0:
                    self._store.wait(keys, timedelta(seconds=_SLACK_SECONDS))


@functools.cache
def launched(place: Placement) -> Launched:
    return Launched(place)


def _variables(place: Placement) -> dict[str, str]:
    return {"RANK": str(place.rank), "LOCAL_RANK": str(place.local_rank), "WORLD_SIZE": str(place.world_size)}
