"""``symm_mem``'s all_reduces. Each rank reads its peers' buffers in their order, and writes only its own."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from accel_plugins.engine.execution.arithmetic import reduce_on_device
from accel_plugins.one_sided.memory import block_of
from accel_plugins.one_sided.peers import Peers
from accel_plugins.one_sided.symmetric import NOTE_WORDS, Buffers, handle_for

_WORD = 1 << 31


def one_shot_all_reduce(peers: Peers, input: Tensor, reduce_op: str) -> Tensor:
    name, output = "one_shot_all_reduce", torch.empty_like(input)
    buffers, parts = _begin(peers, name, input, reduce_op)
    reduce_on_device(output.view(-1), parts, reduce_op, peers.group.collectives.declaration.limits)
    _end(buffers, name)
    return output


def two_shot_all_reduce_(peers: Peers, input: Tensor, reduce_op: str) -> Tensor:
    """Each rank reduces one share, and then copies the others."""
    name, rank, length = "two_shot_all_reduce_", peers.rank, -(-input.numel() // peers.size)
    buffers, parts = _begin(peers, name, input, reduce_op)
    shares = [slice(owner * length, (owner + 1) * length) for owner in range(peers.size)]
    own = [part[shares[rank]] for part in parts]
    reduce_on_device(own[rank], own, reduce_op, peers.group.collectives.declaration.limits)
    buffers.meet(name)
    for owner, share in enumerate(shares):
        if owner != rank:
            parts[rank][share].copy_(parts[owner][share])
    _end(buffers, name)
    return input


def _begin(peers: Peers, name: str, input: Tensor, reduce_op: str) -> tuple[Buffers, list[Tensor]]:
    """Wait for all ranks, compare their calls, and return each one's input as a flat tensor."""
    peers.require_mapping(name)
    if reduce_op != "sum":
        raise ValueError(f"{name}: `reduce_op` is {reduce_op!r}. As in torch's own, it must be 'sum'.")
    if not input.is_contiguous() or input.is_conj() or input.is_neg():
        raise ValueError(f"{name}: the input must be contiguous, and have no lazy conjugate or negative bit.")
    if (handle := handle_for(peers, block_of(input))) is None:
        raise ValueError(f"{name}: the input must be from symm_mem.empty or accel_plugins.empty.")
    buffers: Buffers = handle.target
    places, description = range(buffers.note_start, buffers.note_start + NOTE_WORDS), _describe(name, input)
    note = *divmod(int(input.storage_offset()), _WORD), zlib.crc32(description.encode()) % _WORD
    for place, word in zip(places, note, strict=True):
        buffers.pads[peers.rank].write(place, word)
    buffers.meet(name)
    notes = [[pad.read(place) for place in places] for pad in buffers.pads]
    if others := [rank for rank, each in enumerate(notes) if each[-1] != note[-1]]:
        buffers.meet(name)  # until then a peer may be reading this rank's note
        ranks = [peers.group.info.global_ranks[rank] for rank in others]
        raise DistBackendError(
            f"{peers.health.label}: mismatch in {description}. Nothing was sent. Ranks {ranks} made another "
            "call."
        )
    offsets = [high * _WORD + low for high, low, _ in notes]
    return buffers, [
        buffers.get_buffer(rank, [input.numel()], input.dtype, offset) for rank, offset in enumerate(offsets)
    ]


def _end(buffers: Buffers, name: str) -> None:
    buffers.meet(name)  # all reads are over
    buffers.meet(name)  # and no rank had given up by then, so no input had changed


def _describe(name: str, input: Tensor) -> str:
    return f"{name} of {str(input.dtype).removeprefix('torch.')}[{input.numel()}]"
