"""Walks a file, a folder or an archive as streams. Nothing is written to disk."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from accel_plugins.replay.calls import MAX_RANKS, TraceError
from accel_plugins.support.units import format_size

MAX_UNPACKED = 4 << 30
MAX_EXPANSION = 400
ALWAYS_ALLOWED = 256 << 20
MAX_FILES = 2 * MAX_RANKS
MAX_NESTING = 4

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ZIP_MAGIC = b"PK\x03\x04"
_CONTAINER_SLACK = 1 << 20
_TAR_MAGIC = slice(257, 262)
_CHUNK = 1 << 16


class Unpacked(NamedTuple):
    """A plain file, with its path through the archives around it."""

    name: str
    stream: IO[bytes]


def unpack(path: Path, limit: int | None) -> Iterator[Unpacked]:
    """Yield each plain file under ``path``, unless they come to more than ``limit`` bytes."""
    limit = limit or _default_limit(path)
    # Unpacking is far quicker than parsing, so a first pass refuses a huge or cut-off file early.
    for file in _Walk(limit).path(path):
        while file.stream.read(_CHUNK):
            pass
    yield from _Walk(limit).path(path)


def _default_limit(path: Path) -> int:
    """Real traces shrink some twentyfold, so a file that expands far more is refused early."""
    packed = sum(file.stat().st_size for file, _ in _files_under(path))
    return min(max(MAX_EXPANSION * packed, ALWAYS_ALLOWED), MAX_UNPACKED)


def _files_under(path: Path) -> Iterator[tuple[Path, str]]:
    if path.is_dir():
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
            for file in (Path(folder, name) for name in sorted(names)):
                if file.is_file() and not _is_hidden(file.name):
                    yield file, str(file.relative_to(path))
    elif path.is_file():
        yield path, path.name
    else:
        raise TraceError(f"{path} is not a file or a folder. A pipe can't be read twice: save it first.")


class _Allowance:
    """Counts unpacked bytes against a limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0

    def spend(self, count: int, name: str) -> None:
        self.check(count, name)
        self.spent += count

    def check(self, count: int, name: str) -> None:
        if self.spent + count > self.limit:
            raise TraceError(
                f"{name} takes the unpacked size past the limit of {format_size(self.limit)}. "
                "If you trust the source, set --max-unpacked above that."
            )


class _Metered(io.RawIOBase):
    """A stream whose ``head`` has been read already, and whose bytes count against an allowance."""

    def __init__(self, head: bytes, rest: IO[bytes], name: str, allowance: _Allowance) -> None:
        self._head, self._rest, self._name, self._allowance = head, rest, name, allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._head = self._head[: len(buffer)], self._head[len(buffer) :]
        if not data:
            with _unpacking(self._name):
                data = self._rest.read(len(buffer))
        self._allowance.spend(len(data), self._name)
        buffer[: len(data)] = data
        return len(data)


class _Walk:
    """One pass over all the files under a path, through any archives and compression."""

    def __init__(self, limit: int) -> None:
        # Each depth of packing has its own allowance, so that a file isn't counted once for each archive.
        self._contents = _Allowance(limit)
        self._containers = [_Allowance(limit + _CONTAINER_SLACK) for _ in range(MAX_NESTING)]
        self._files = 0

    def path(self, path: Path) -> Iterator[Unpacked]:
        for file, name in _files_under(path):
            yield from self._file(file, name)

    def _file(self, path: Path, name: str) -> Iterator[Unpacked]:
        with _unpacking(name), path.open("rb") as stream:
            is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
            stream.seek(0)
            yield from self._zip(stream, name) if is_zip else self._member(stream, name, path.stat().st_size)

    def _member(self, stream: IO[bytes], name: str, size: int, depth: int = 0) -> Iterator[Unpacked]:
        self._contents.check(size, name)
        with _unpacking(name):
            head = stream.read(tarfile.BLOCKSIZE)
        decompress = next((open_ for magic, open_ in _DECOMPRESSORS.items() if head.startswith(magic)), None)
        if not decompress and head[_TAR_MAGIC] != b"ustar":
            yield Unpacked(name, io.BufferedReader(_Metered(head, stream, name, self._contents)))
            return
        if depth >= MAX_NESTING:
            raise TraceError(f"{name} is packed more than {MAX_NESTING} layers deep. Unpack it first.")
        packed = io.BufferedReader(_Metered(head, stream, name, self._containers[depth]))
        if decompress:
            yield from self._member(decompress(packed), name, 0, depth + 1)
        else:
            yield from self._tar(packed, name, depth + 1)

    def _tar(self, stream: IO[bytes], name: str, depth: int) -> Iterator[Unpacked]:
        with _unpacking(name), tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                self._count_file(name)
                if member.isfile() and not _is_hidden(member.name):
                    content = archive.extractfile(member)
                    assert content is not None
                    yield from self._member(content, f"{name}/{member.name}", member.size, depth)
        # The checksum of a compressed archive comes after its last member.
        while stream.read(_CHUNK):
            pass

    def _zip(self, stream: IO[bytes], name: str) -> Iterator[Unpacked]:
        with zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                self._count_file(name)
                if member.flag_bits & 1:
                    raise TraceError(f"{name} is encrypted. Unpack it first.")
                if not member.is_dir() and not _is_hidden(member.filename):
                    with archive.open(member) as content:
                        yield from self._member(content, f"{name}/{member.filename}", member.file_size, 1)

    def _count_file(self, name: str) -> None:
        self._files += 1
        if self._files > MAX_FILES:
            raise TraceError(f"{name} holds more than {MAX_FILES} files. Pack just the traces.")


def _is_hidden(name: str) -> bool:
    """Say whether this is something like the ``._`` twin that macOS gives each file in an archive."""
    return any(part.startswith((".", "__MACOSX")) and part != ".." for part in PurePosixPath(name).parts)


@contextmanager
def _unpacking(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise TraceError(f"{name} is cut off or damaged ({error}). Copy it again.") from error
    except (OSError, NotImplementedError, UnicodeError) as error:
        raise TraceError(f"{name} can't be read: {error}") from error
