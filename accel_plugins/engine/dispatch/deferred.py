"""Compares a stream-ordered library's calls after they are queued, in the store, so that no stream waits."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from torch.distributed import Store

from accel_plugins.api.mailbox import Mailbox
from accel_plugins.engine.dispatch.headers import Header, MessageHeader, merged
from accel_plugins.engine.dispatch.listing import listing, share_of_listing
from accel_plugins.engine.stores import poll, read_existing
from accel_plugins.engine.supervision.health import Mismatch
from accel_plugins.engine.supervision.heartbeat import Participant
from accel_plugins.engine.supervision.recorder import LOG_ENTRY, History, Recorder

_CHILDREN = 16
#: How long a rank that has found a mismatch waits for the others' calls, to show them.
_LISTING_SECONDS = 0.3
_VERDICT, _AGREED, _DIFFERS = "verdict", b"agreed", b"differs"


class _Feed:
    """A run of entries from one rank to another, in numbered keys that the reader deletes."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._number = store, name, 0
        #: Those that have been read and not yet used, or that are yet to be written.
        self.entries: deque[tuple[bytes, int]] = deque()

    def write(self) -> None:
        if self.entries:
            self._store.set(self._key(), b"".join(LOG_ENTRY.pack(*each) for each in self.entries))  # type: ignore[arg-type]
            self._number += 1
            self.entries.clear()

    def read(self) -> None:
        while self._store.check([key := self._key()]):
            self.entries += LOG_ENTRY.iter_unpack(self._store.get(key))
            self._number += 1
            self._store.delete_key(key)

    def _key(self) -> str:
        return f"{self._name}/{self._number}"


class _Collectives:
    """The headers are merged up a tree, and rank 0 says how far they agree."""

    def __init__(self, store: Store, rank: int, global_ranks: Sequence[int], history: History) -> None:
        self._store, self._rank, self._global_ranks, self._history = store, rank, global_ranks, history
        children = range(rank * _CHILDREN + 1, min((rank + 1) * _CHILDREN + 1, len(global_ranks)))
        self._children = [_Feed(store, f"collectives/{child}") for child in children]
        self._parent = _Feed(store, f"collectives/{rank}")
        self._own: deque[tuple[bytes, int]] = deque()
        #: Sequence numbers: of this rank's last call, and of the last that all ranks are known to agree on.
        self._last = self._agreed = 0

    def add(self, entries: Iterable[tuple[bytes, int]]) -> None:
        self._own += entries
        self._last = self._own[-1][1] if self._own else self._last

    def is_settled(self) -> bool:
        return self._agreed >= self._last

    def step(self) -> None:
        for child in self._children if self._own else ():
            child.read()
        sources = [self._own, *(child.entries for child in self._children)]
        for _ in range(min(map(len, sources))):
            headers, (seq, *_) = zip(*(source.popleft() for source in sources), strict=True)
            self._parent.entries.append((merged(headers) if self._children else headers[0], seq))
        word, seq = self._judge() if self._rank == 0 else self._ask()
        if word == _DIFFERS:
            calls = " the store has failed, so they can't be shown."
            with contextlib.suppress(RuntimeError):
                calls = self._listing(seq)
            raise Mismatch(
                f"mismatch in the collective with sequence number {seq}, which had been queued. "
                f"Make these calls agree:{calls}\nIts result is undefined"
            )
        self._agreed = seq

    def _judge(self) -> tuple[bytes, int]:
        entries = self._parent.entries
        if not entries:
            return _AGREED, self._agreed
        bad = next((seq for header, seq in entries if Header.read(header).is_mismatch), None)
        word, seq = (_AGREED, entries[-1][1]) if bad is None else (_DIFFERS, bad)
        self._store.set(_VERDICT, b"%s %d" % (word, seq))  # type: ignore[arg-type]
        entries.clear()
        return word, seq

    def _ask(self) -> tuple[bytes, int]:
        self._parent.write()
        word, seq = self._store.get(_VERDICT).split() if self._store.check([_VERDICT]) else (_AGREED, b"0")
        return word, int(seq)

    def _listing(self, seq: int) -> str:
        mine = next((str(each.call) for each in self._history.recent() if each.seq == seq), "not recorded")
        keys = {rank: f"call/{rank}" for rank in self._global_ranks}
        self._store.set(keys[self._global_ranks[self._rank]], share_of_listing(mine, len(keys)))  # type: ignore[arg-type]
        deadline = time.monotonic() + _LISTING_SECONDS
        poll(lambda: self._store.check([*keys.values()]), len(keys), lambda: time.monotonic() > deadline)
        found = read_existing(self._store, [*keys.values()])
        return listing({rank: found[key] for rank, key in keys.items() if key in found})


class _Messages:
    """Each receiver compares its receives with the headers that their senders have written."""

    def __init__(self, store: Store, rank: int, global_ranks: Sequence[int]) -> None:
        self._store, self._rank, self._global_ranks = store, rank, global_ranks
        self._feeds: dict[tuple[int, int], _Feed] = {}
        self._mailbox: Mailbox[MessageHeader, MessageHeader] = Mailbox()
        self._own: deque[tuple[bytes, int]] = deque()
        self._sources: set[int] = set()

    def add(self, entries: Iterable[tuple[bytes, int]]) -> None:
        self._own += entries

    def is_settled(self) -> bool:
        unsent = any(feed.entries for (source, _), feed in self._feeds.items() if source == self._rank)
        return not (self._own or unsent or any(map(self._mailbox.expects, self._sources)))

    def step(self) -> None:
        while self._own:
            data, tag = self._own.popleft()
            if not (header := MessageHeader.read(data)).is_receive:
                self._feed(self._rank, header.peer).entries.append((data, tag))
                continue
            self._sources.add(header.peer)
            if sent := self._mailbox.post(header.peer, tag, header):
                self._compare(header, sent)
        for (source, _), feed in self._feeds.items():
            if source == self._rank:
                feed.write()
        for source in filter(self._mailbox.expects, self._sources):
            (feed := self._feed(source, self._rank)).read()
            while feed.entries:
                data, tag = feed.entries.popleft()
                if receive := self._mailbox.arrive(source, tag, sent := MessageHeader.read(data)):
                    self._compare(receive, sent)

    def _feed(self, source: int, target: int) -> _Feed:
        if (source, target) not in self._feeds:
            self._feeds[source, target] = _Feed(self._store, f"messages/{source}>{target}")
        return self._feeds[source, target]

    def _compare(self, receive: MessageHeader, sent: MessageHeader) -> None:
        try:
            receive.compare(sent, self._global_ranks[receive.peer])
        except ValueError as error:
            raise Mismatch(f"a receive that had been queued has a {error}") from None


class DeferredCheck:
    """One group's. It asks nothing of the store while all calls are known to agree."""

    def __init__(self, participant: Participant, token: str, recorder: Recorder) -> None:
        store, rank, global_ranks = (
            participant.part_of_store(f"{token}/calls"),
            recorder.rank,
            recorder.global_ranks,
        )
        self._participant, self._next_look = participant, 0.0
        self._logs = recorder.collectives.take_log, recorder.messages.take_log
        self._parts: Sequence[_Collectives | _Messages] = (
            _Collectives(store, rank, global_ranks, recorder.collectives),
            _Messages(store, rank, global_ranks),
        )
        self._lock = threading.Lock()

    def look(self) -> None:
        """Compare what can be compared now, unless the last time was just now.

        :raises Mismatch: If calls differ.
        """
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + self._participant.period / 3
            self._step()

    def settle(self, gives_up: Callable[[], bool]) -> None:
        """As ``look``, until every call has been compared."""
        poll(self._step, 1, gives_up)

    def _step(self) -> bool:
        """Return whether nothing is left to compare."""
        with self._lock:
            is_possible = not self._participant.client.is_gone()
            for part, log in zip(self._parts, self._logs, strict=True):
                entries = LOG_ENTRY.iter_unpack(log())
                if is_possible:
                    part.add(entries)
                if is_possible and not part.is_settled():
                    with contextlib.suppress(RuntimeError):  # the store has failed: try again next time
                        part.step()
            return not is_possible or all(part.is_settled() for part in self._parts)
