"""Byte counts for people."""

from __future__ import annotations

import re

_PREFIXES = "KMGT"


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.4g} {_PREFIXES[power - 1]}iB" if power else f"{count} B"


def parse_bytes(text: str) -> int:
    """Read a size such as ``4096``, ``512M`` or ``1.5GiB``. Prefixes are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M or 4G.")
    number, prefix = match.groups()
    return int(float(number) * 1024 ** (_PREFIXES.index(prefix) + 1 if prefix else 0))
