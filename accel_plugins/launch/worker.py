"""What runs in a rank's process."""

from __future__ import annotations

import bisect
import faulthandler
import itertools
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from accel_plugins.api.errors import SetupError
from accel_plugins.api.plugin import BasePlugin, NativePlugin, Plugin
from accel_plugins.launch.process import STACK_SIGNAL
from accel_plugins.launch.reply import Reply
from accel_plugins.launch.resolve import require_known_to_torch, require_usable
from accel_plugins.launch.target import Placement, Target, backend_plugin, bind, import_modules
from accel_plugins.loading.registry import REPLACE_VARIABLE

if TYPE_CHECKING:
    import torch
    from torch.distributed import Store

    from accel_plugins.launch.coordination import Rendezvous


@dataclass(kw_only=True)
class Rank:
    """The first argument of every function that is called on the ranks.

    :param store: Shared by the ranks, and empty when they start. It does not go through the backend.
    :param state: Lasts from call to call, until the ranks are restarted.
    """

    rank: int
    world_size: int
    device: torch.device
    target: Target
    plugin: BasePlugin | None
    store: Store
    state: dict[str, Any] = field(default_factory=dict)
    _inits: int = 0

    def init_process_group(self, **overrides: Any) -> None:
        """Make the default group, or make it again once it is destroyed. Takes torch's keywords."""
        import torch.distributed as dist

        self._inits += 1
        store = dist.PrefixStore(f"init{self._inits}", self.store)
        defaults = {"backend": self.target.backend, "rank": self.rank, "world_size": self.world_size}
        dist.init_process_group(**{**defaults, "store": store, **overrides})


_this_rank: Rank | None = None


def serve(connection: Connection) -> None:
    """Answer calls until told to exit."""
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    answer_calls(connection)
    leave()


def answer_calls(connection: Connection, before_each: Callable[[], None] = lambda: None) -> None:
    extend_search_path(connection.recv())
    while (request := connection.recv()) is not None:
        function, arguments = request
        before_each()
        try:
            connection.send(Reply(0, "returned", pkgutil.resolve_name(function)(*arguments)))
        except SetupError as error:
            connection.send(Reply(0, "unusable", summary=str(error)))
        except Exception as error:
            summary = f"raised {type(error).__name__}: {error}"
            connection.send(Reply(0, "raised", summary=summary, detail=traceback.format_exc()))


def leave() -> None:
    """Destroy this rank's groups, if it has any."""
    if _this_rank is not None:
        import torch.distributed as dist

        if dist.is_initialized():
            dist.destroy_process_group()


def extend_search_path(folders: Sequence[str]) -> None:
    """Let a rank import whatever the command can."""
    sys.path += [folder for folder in folders if folder not in sys.path]


def join(target: Target, rendezvous: Rendezvous) -> None:
    """Load the backend, and bind this rank's device."""
    from accel_plugins.bridge.factory import prepare_bridge
    from accel_plugins.bridge.registration import load_native
    from accel_plugins.detection.probing import probe_here

    global _this_rank
    os.environ.pop(REPLACE_VARIABLE, None)  # a report names the backend that ran
    place = Placement.from_launcher()
    assert place is not None
    if target.islands:
        island = bisect.bisect(list(itertools.accumulate(target.islands)), place.rank)
        os.environ["ACCEL_PLUGINS_ISLAND"] = f"{island} of {','.join(map(str, target.islands))}"
    import_modules(target.imports)
    plugin = backend_plugin(target.backend, target.device_type)
    if plugin is not None and plugin.device_type == target.device_type:
        require_usable(probe_here(plugin), target.backend, target.device_type)
    index = target.device_index(place.local_rank)
    device = bind(target.device_type, index, plugin)
    # Some vendors' packages take a card when they are imported, so binding comes first.
    if isinstance(plugin, NativePlugin):
        load_native(plugin)
    elif isinstance(plugin, Plugin):
        prepare_bridge(plugin)
    require_known_to_torch(target.backend)
    _this_rank = Rank(
        rank=place.rank,
        world_size=place.world_size,
        device=device,
        target=target,
        plugin=plugin,
        store=rendezvous.connect(),
    )


def make_group(rank: Rank, group_timeout: float) -> None:
    rank.init_process_group(timeout=timedelta(seconds=group_timeout))


def call(function: str, arguments: Sequence[Any]) -> Any:
    return pkgutil.resolve_name(function)(_this_rank, *arguments)
