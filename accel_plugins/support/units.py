"""Byte counts for people. Units are powers of two, as in nccl-tests."""

from __future__ import annotations

import re

_PREFIXES = "KMGT"


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1]}iB" if power else f"{size} B"


def parse_size(text: str) -> int:
    """Read a size such as ``512``, ``4K`` or ``1.5GiB``."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** (_PREFIXES.index(match[2]) + 1 if match[2] else 0)) if match else 0
    if size < 1:
        raise ValueError(f"{text!r} is not a size. Write a number of bytes above 0, such as 512, 4K or 1G.")
    return size
