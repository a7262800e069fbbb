"""Reads a JSON object one member, or one item of an array, at a time, so that memory stays flat."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from accel_plugins.replay.calls import TraceError

#: The most characters in one record.
MAX_RECORD = 16 << 20

_CHUNK = 1 << 20
#: A token that ends this close to the end of the buffer may go on in the next chunk.
_MARGIN = 32
_NOT_BLANK = re.compile(r"[^ \t\r\n]")
# The profiler copies kernel names and stack frames into its file without escaping control characters.
_decode = json.JSONDecoder(strict=False).raw_decode


class JsonStream:
    """A position in a JSON file, with only the text of the current value in memory."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream = stream
        self._name = name
        head = stream.read(4)
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(head))(errors="replace")
        self._text = self._decoder.decode(head)
        self._position = 0
        self._lines_dropped = 0

    def peek(self) -> str:
        """Return the next character that isn't blank, or ``""`` at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found.group()

    def value(self) -> Any:
        """Read the next value whole."""
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if error.pos < len(self._text) - _MARGIN and not error.msg.startswith("Unterminated"):
                    raise self._damaged(error.msg, error.pos) from None
                if not self._read_more():
                    raise self._cut_off() from None
            except (RecursionError, ValueError):
                raise self._damaged("a value is too long or too deeply nested", self._position) from None
            else:
                if end < len(self._text) - _MARGIN or not self._read_more():
                    self._position = end
                    return value

    def keys(self) -> Iterator[Any]:
        """Yield each key of the object that comes next. The caller must read its value."""
        for _ in self._members("{", "}"):
            key = self.value()
            self._take(":")
            yield key

    def items(self) -> Iterator[Any]:
        """Yield each item of the array that comes next."""
        for _ in self._members("[", "]"):
            yield self.value()

    def expect_end(self) -> None:
        if self.peek():
            raise self._damaged("more follows the end of the trace", self._position)

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, expected: str) -> None:
        found = self.peek()
        if found != expected:
            raise self._damaged(f"expected {expected!r}", self._position) if found else self._cut_off()
        self._position += 1

    def _read_more(self) -> bool:
        pending = len(self._text) - self._position
        if pending > MAX_RECORD:
            raise self._damaged(f"one record is over the limit of {MAX_RECORD >> 20} MiB", self._position)
        # Doubling keeps the retries on a long record linear in its length.
        data = self._stream.read(max(_CHUNK, pending))
        if data:
            self._lines_dropped += self._text.count("\n", 0, self._position)
            self._text = self._text[self._position :] + self._decoder.decode(data)
            self._position = 0
        return bool(data)

    def _damaged(self, problem: str, position: int) -> TraceError:
        line = self._lines_dropped + self._text.count("\n", 0, position) + 1
        return TraceError(f"{self._name} is damaged at line {line}: {problem}. Copy or record it again.")

    def _cut_off(self) -> TraceError:
        return TraceError(
            f"{self._name} is cut off: its JSON never ends. A job that is killed, or that doesn't call "
            "unregister_callback() on its observer, leaves such a file. Copy or record it again."
        )
