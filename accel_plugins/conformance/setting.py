"""What a case needs, and what the backend and the device offer. It loads no torch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from accel_plugins.api.capabilities import FORMS, Capabilities


@dataclass(frozen=True)
class Needs:
    """What a case uses, in the terms of ``Capabilities``. A backend that declares less may refuse it.

    :param op: A name from ``OPERATIONS``.
    :param forms: Names from ``FORMS``. Only an SDK backend promises any other.
    :param flags: Boolean members of ``Capabilities``, such as ``tags``.
    :param nbytes: The size of one rank's part.
    """

    op: str | None = None
    dtype: str | None = None
    reduce_op: str | None = None
    forms: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    nbytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a module's ``cases(setting)`` may depend on. It is the same on every rank.

    :param capabilities: The backend's declaration, or ``None`` if it has no plugin.
    :param strict: The backend is built with the SDK, so what is advice to others is a failure.
    :param dtypes: Those that came back unchanged from the device.
    :param known_faults: The ``-k`` expressions of the known faults that apply to the installed versions.
    :param huge: The user asked for tensors of over 2^31 elements.
    """

    world_size: int
    device_type: str
    capabilities: Capabilities | None
    strict: bool
    dtypes: Collection[str]
    has_streams: bool = False
    known_faults: tuple[str, ...] = ()
    seed: int = 0
    huge: bool = False

    def has(self, flag: str) -> bool:
        """Say whether a boolean member of ``Capabilities`` is declared."""
        return self.capabilities is not None and getattr(self.capabilities, flag)

    def declares(self, needs: Needs, ranks: tuple[int, ...] | None = None) -> bool:
        """Say whether the backend has promised this, on the group of these ranks."""
        if not all(self.has(flag) for flag in needs.flags):
            return False
        if self.strict or needs.op is None:
            return True
        if self.capabilities is None or set(needs.forms) - (set(FORMS) - set(self.capabilities.refuses)):
            return False
        ranks = ranks or tuple(range(self.world_size))
        sized = [
            each
            for each in self.capabilities.supports(needs.op)
            if each.sizes is None
            or (needs.nbytes is not None and needs.nbytes in each.size_range(len(ranks)))
        ]
        support = Capabilities(ops={needs.op: sized}).find(needs.op, needs.dtype, needs.reduce_op)
        if support is None or (support.groups and not support.groups(ranks, self.world_size)):
            return False
        if needs.nbytes is None:
            return support.multiple_of == 1
        limit = support.byte_limit(len(ranks))
        return needs.nbytes % support.multiple_of == 0 and (limit is None or needs.nbytes <= limit)
