"""torch's windows, by the rules of its NCCL's: a put also signals, and each wait takes one signal."""

from __future__ import annotations

from datetime import timedelta
from typing import NamedTuple

from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.one_sided.memory import block_of, tensor_on
from accel_plugins.one_sided.peers import Offer, Peers
from accel_plugins.one_sided.signals import Awaited, Signals, check_rank

_PUTS, _BARRIER = range(2)


class _Registered(NamedTuple):
    """Each rank's tensor, and this rank's own if the window is to keep it."""

    tensors: list[Tensor]
    signals: Signals
    kept: Tensor | None


class Window:
    """Its methods are those of torch's. Only a wait is ever left to a Work."""

    def __init__(self, peers: Peers) -> None:
        peers.require_mapping("windows")
        self._peers = peers
        self._registered: _Registered | None = None

    def tensor_register(self, tensor: Tensor, owning: bool = True) -> None:
        if self._registered:
            raise RuntimeError("the window has a tensor already. Call tensor_deregister first.")

        def offer() -> tuple[Offer, object]:
            if (block := block_of(tensor)) is None or not tensor.is_contiguous():
                raise ValueError(
                    "a window needs a contiguous tensor from accel_plugins.empty or symm_mem.empty"
                )
            start = int(tensor.storage_offset()) * tensor.itemsize
            return Offer(block, start, tensor.nbytes), (str(tensor.dtype), tensor.shape)

        storages, notes = self._peers.map_all(offer)
        dtypes, shapes = zip(*notes, strict=True)
        if len(set(dtypes)) > 1:
            raise ValueError(f"a window must have one dtype on all ranks, but has {', '.join(dtypes)}")
        tensors = [tensor_on(each, tensor.dtype, shape) for each, shape in zip(storages, shapes, strict=True)]
        self._registered = _Registered(tensors, Signals(self._peers, 2), tensor if owning else None)

    def tensor_deregister(self) -> None:
        """Once it returns, every peer's puts have arrived."""
        signals, self._registered = self._state().signals, None
        signals.barrier(_BARRIER, "tensor_deregister")

    def put(self, tensor: Tensor, dst_rank: int, offset: int) -> None:
        state = self._state()
        state.signals.check_usable(dst_rank)
        target = state.tensors[dst_rank].view(-1)
        if tensor.dtype != target.dtype or not 0 <= offset <= len(target) - tensor.numel():
            raise ValueError(
                f"{tensor.numel()} of {tensor.dtype} at the offset {offset} don't fit in rank {dst_rank}'s "
                f"window, which has {len(target)} of {target.dtype}"
            )
        target.data[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor.detach())
        state.signals.send(dst_rank, _PUTS)

    def signal(self, peer_rank: int) -> None:
        self._state().signals.send(peer_rank, _PUTS)

    def wait_signal(self, peer_rank: int, async_op: bool, timeout: timedelta) -> SignalWork:
        signals = self._state().signals
        work = SignalWork(self._peers, signals, signals.expect(peer_rank, _PUTS), _seconds(timeout))
        if not async_op:
            work.wait(timedelta(0))
        return work

    def map_remote_tensor(self, rank: int) -> Tensor:
        self.check_peer(rank)
        return self._state().tensors[rank].data

    def check_peer(self, rank: int) -> None:
        check_rank(rank, len(self._state().tensors))

    def _state(self) -> _Registered:
        if self._registered is None:
            raise RuntimeError("the window has no tensor. Call tensor_register on all ranks first.")
        return self._registered


class SignalWork:
    """A ``wait_signal``. Its time runs while the program waits for it."""

    def __init__(self, peers: Peers, signals: Signals, signal: Awaited, timeout: float | None) -> None:
        self._health, self._signals, self._signal, self._timeout = peers.health, signals, signal, timeout

    def wait(self, patience: timedelta) -> None:
        if not self._signals.wait([self._signal], "wait_signal", self._timeout, _seconds(patience)):
            raise DistBackendError(
                f"{self._health.label}: the wait for wait_signal timed out after {_seconds(patience):g} s. "
                "The signal may still come."
            )

    def is_completed(self) -> bool:
        return self._health.failure is not None or self._signals.has_come(self._signal)


def _seconds(time: timedelta) -> float | None:
    """torch says "no timeout" with zero or less."""
    return max(time.total_seconds(), 0) or None
