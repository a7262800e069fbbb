"""Shows the ranks' calls side by side, for the error of a mismatch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from accel_plugins.engine.planning.algorithms.choice import FEW_RANKS

#: It shows this many of a call's first tensors or sizes, and of those before the difference.
_SHOWN_ITEMS = 16
#: It shows this many lines, and gathers about this many bytes for them.
_SHOWN_LINES, _LISTING_BYTES = 64, 4 << 20


def share_of_listing(text: str, size: int) -> bytes:
    """Return as much of one rank's text as a group of this size gathers."""
    whole = text.encode()
    share = whole[: max(_LISTING_BYTES // size, 256)]
    return share + b"..." * (len(share) < len(whole))


def listing(texts: Mapping[int, bytes]) -> str:
    """Return a line with each global rank's text. In a larger group, ranks with the same text share one."""
    alike: dict[tuple[bytes, int | None], list[int]] = {}
    for rank, text in texts.items():
        alike.setdefault((text, rank if len(texts) <= FEW_RANKS else None), []).append(rank)
    shown = list(alike)[:_SHOWN_LINES]
    shortened = _shortened([each.decode(errors="ignore").rstrip() for each, _ in shown])
    lines = [f"{_ranks(alike[key])}: {each}" for key, each in zip(shown, shortened, strict=True)]
    return "".join(f"\n  {line}" for line in (*lines, *_gap(len(alike) - len(shown))))


def _ranks(ranks: Sequence[int]) -> str:
    """Name the first rank, and the others in runs, as in ``rank 0 (and 1-6, 8)``."""
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ranks[1:]), lambda at: at[1] - at[0])
    ]
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    others = ", ".join([*texts[:_SHOWN_ITEMS], *["..."] * (len(texts) > _SHOWN_ITEMS)])
    return f"rank {ranks[0]}" + (f" (and {others})" if others else "")


def _shortened(texts: Sequence[str]) -> list[str]:
    """Cut long calls down to their first items, and those round the place where each departs from another."""
    lists = [text.split(", ") for text in texts]
    shortened = []
    for items in lists:
        other = next((each for each in lists if each != items), items)
        pairs = enumerate(itertools.zip_longest(items, other))
        place = next((index for index, (ours, theirs) in pairs if ours != theirs), 0)
        start, stop = max(place - _SHOWN_ITEMS, _SHOWN_ITEMS), place + 2 * _SHOWN_ITEMS
        shown = [
            *items[:_SHOWN_ITEMS],
            *_gap(start - _SHOWN_ITEMS),
            *items[start:stop],
            *_gap(len(items) - stop),
        ]
        shortened.append(", ".join(shown))
    return shortened


def _gap(items: int) -> list[str]:
    return [f"({items} more)"] if items > 0 else []
