"""A description of one call, from which its id, its needs and its data all follow. It loads no torch."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Literal

from accel_plugins.conformance.setting import Needs

#: The operation in ``Capabilities.ops`` that each function of ``torch.distributed`` belongs to.
FAMILY = {
    "broadcast": "broadcast",
    "all_reduce": "all_reduce",
    "reduce": "reduce",
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "gather": "gather",
    "scatter": "scatter",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all": "all_to_all",
    "all_to_all_single": "all_to_all",
    "send": "transfer",
    "batch_isend_irecv": "transfer",
}
OPS = tuple(FAMILY)
REDUCING = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor")
ROOTED = ("broadcast", "reduce", "gather", "scatter", "send")
POINT_TO_POINT = ("send", "batch_isend_irecv")
#: Operations whose largest buffer holds a part for every rank.
ONE_PART_PER_RANK = tuple(
    op for op in OPS if op not in ("broadcast", "all_reduce", "reduce", *POINT_TO_POINT)
)
#: Forms in which the parts differ in size.
UNEVEN = ("uneven", "zero_splits", "silent_rank", "random_splits")

_DECLARED_FORM = {
    ("all_gather_into_tensor", "stacked"): "stacked_all_gather",
    ("reduce_scatter_tensor", "stacked"): "stacked_reduce_scatter",
    ("all_gather", "uneven"): "uneven_all_gather",
    ("all_gather", "random_splits"): "uneven_all_gather",
    ("reduce_scatter", "random_splits"): "uneven_reduce_scatter",
    ("all_gather", "coalesced"): "coalesced_list_all_gather",
    ("reduce_scatter", "uneven"): "uneven_reduce_scatter",
    ("gather", "single"): "gather_into_tensor",
    ("batch_isend_irecv", "self_send"): "self_send",
    ("batch_isend_irecv", "self_and_others"): "self_send",
    **{("all_to_all", form): "ragged_all_to_all" for form in UNEVEN},
}


def item_size(dtype: str) -> int:
    """Return the bytes of one element. A dtype's name has its bits."""
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) // 8 if bits else 1


@dataclass(frozen=True)
class CallSpec:
    """One call as every rank of a group makes it.

    :param shape: That of one rank's part.
    :param reduce_op: Read only by operations that reduce.
    :param root: A group rank.
    :param layout: A ``Layout``, or ``mixed`` or ``half_strided``, in which neighbours differ.
    :param form: A way to call the operation, which its function in ``operations`` knows.
    :param in_place: The input and the output overlap. The form ``in_place`` is short for this.
    :param data: Data from ``rounding``, in place of the exact data.
    :param entries: A coalesced call or ``many_messages`` has so many, of different sizes, in place of a few.
    """

    op: str
    dtype: str = "float32"
    shape: tuple[int, ...] = (37,)
    reduce_op: str = "sum"
    root: int = 0
    layout: str = "dense"
    form: str = ""
    asynchronous: bool = False
    in_place: bool = False
    data: Literal["", "inexact", "unbiased", "ties", "wraps"] = ""
    entries: int = 0
    mixes_dtypes: bool = False

    def __post_init__(self) -> None:
        if self.form == "in_place":
            object.__setattr__(self, "form", "")
            object.__setattr__(self, "in_place", True)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_size(self.dtype)

    @property
    def reduction(self) -> str | None:
        return self.reduce_op if self.op in REDUCING else None

    @property
    def variant(self) -> str:
        words = (
            self.dtype,
            self.reduction,
            "n" + "x".join(map(str, self.shape)) if self.shape else "scalar",
            f"root{self.root}" if self.op in ROOTED else "",
            self.layout if self.layout != "dense" else "",
            self.form,
            "in_place" if self.in_place else "",
            "async" if self.asynchronous else "",
            self.data,
            f"entries{self.entries}" if self.entries else "",
            "mixed_dtypes" if self.mixes_dtypes else "",
        )
        return "-".join(filter(None, words))

    @property
    def needs(self) -> Needs:
        uneven = self.form in UNEVEN
        forms = (
            _DECLARED_FORM.get((self.op, self.form)),
            "list_all_to_all" if self.op == "all_to_all" else None,
            "strided" if self.layout not in ("dense", "offset") else None,
            "coalesced" if self.form.startswith(("coalesced", "manager")) else None,
            "mixed_dtypes" if self.mixes_dtypes and self.op not in POINT_TO_POINT else None,
        )
        has_splits = self.op == "all_to_all_single" and (uneven or self.form == "equal_splits")
        return Needs(
            op="all_to_all_v" if has_splits else FAMILY[self.op],
            dtype=self.dtype,
            reduce_op=self.reduction,
            forms=tuple(filter(None, forms)),
            nbytes=None if uneven else self.nbytes,
        )

    def possible(self, group_size: int) -> bool:
        """Say whether torch lets the call through to a backend at all."""
        if self.op in POINT_TO_POINT and group_size == 1:
            return self.form == "self_send"
        if (self.op == "all_to_all_single" and not self.shape) or (
            self.form == "coalesced" and self.mixes_dtypes
        ):
            return False
        return not (
            self.op == "all_reduce" and self.dtype.startswith("complex") and self.reduce_op == "product"
        )
