"""Standard output and standard error that can't end a run, whatever happens to them."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO


class _ForgivingStream(io.TextIOBase):
    """Escapes what a stream can't encode, and keeps its first error instead of raising it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding or "utf-8"

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        try:
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()
        except OSError as error:
            self.error = self.error or error
            # Python flushes the stream again at exit, and would then exit with status 120.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
        return len(text)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    """Let the block run to its end, and only then say that its output was lost.

    A reader that has left, as ``head`` does, is no error. A full disk turns exit status 0 into 2.
    """
    _fill_closed_descriptors()
    stdout, stderr = (_ForgivingStream(stream or io.StringIO()) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):  # type: ignore[type-var]
        try:
            yield
        except SystemExit as ending:
            if stdout.error is None or isinstance(stdout.error, BrokenPipeError):
                raise
            stderr.write(f"Error: standard output could not be written: {stdout.error.strerror}.\n")
            sys.exit(ending.code or 2)


def _fill_closed_descriptors() -> None:
    """After ``>&-``, a rank's socket would get descriptor 1, and the rank's own output would replace it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
