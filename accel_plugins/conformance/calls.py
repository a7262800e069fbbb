"""A description of one call, from which its id, its needs and its data all follow."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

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
UNEVEN = ("uneven", "zero_splits", "silent_rank")

_DECLARED_FORM = {
    ("all_gather_into_tensor", "stacked"): "stacked_all_gather",
    ("reduce_scatter_tensor", "stacked"): "stacked_reduce_scatter",
    ("all_gather", "uneven"): "uneven_all_gather",
    ("all_gather", "coalesced"): "coalesced_list_all_gather",
    ("reduce_scatter", "uneven"): "uneven_reduce_scatter",
    ("gather", "single"): "gather_into_tensor",
    ("batch_isend_irecv", "self_send"): "self_send",
    ("batch_isend_irecv", "self_and_others"): "self_send",
    **{("all_to_all", form): "ragged_all_to_all" for form in UNEVEN},
}


@dataclass(frozen=True)
class CallSpec:
    """One call as every rank of a group makes it.

    :param shape: That of one rank's part.
    :param reduce_op: Read only by operations that reduce.
    :param root: A group rank.
    :param layout: A ``Layout``, or ``mixed`` or ``half_strided``, in which neighbours differ.
    :param form: A way to call the operation, which its function in ``operations`` knows.
    """

    op: str
    dtype: str = "float32"
    shape: tuple[int, ...] = (37,)
    reduce_op: str = "sum"
    root: int = 0
    layout: str = "dense"
    form: str = ""
    asynchronous: bool = False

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
            "async" if self.asynchronous else "",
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
        )
        has_splits = self.op == "all_to_all_single" and (uneven or self.form == "equal_splits")
        return Needs(
            op="all_to_all_v" if has_splits else FAMILY[self.op],
            dtype=self.dtype,
            reduce_op=self.reduction,
            forms=tuple(filter(None, forms)),
            nbytes=None if uneven else math.prod(self.shape) * getattr(torch, self.dtype).itemsize,
        )

    def possible(self, group_size: int) -> bool:
        """Say whether torch lets the call through to a backend at all."""
        if self.op in POINT_TO_POINT and group_size == 1:
            return self.form == "self_send"
        if self.op == "all_to_all_single" and not self.shape:
            return False
        return not (
            self.op == "all_reduce" and self.dtype.startswith("complex") and self.reduce_op == "product"
        )
