"""What the suite finds in stock gloo. A range with no upper end has not been seen fixed."""

from accel_plugins import KnownFault

_ISSUES = "https://github.com/pytorch/pytorch/issues"
_ALWAYS = {"torch": ">=2.8"}
_BEFORE_2_11 = {"torch": ">=2.8,<2.11"}
_BEFORE_2_13 = {"torch": ">=2.8,<2.13"}
_REDUCE_SCATTER = "(reduce_scatter or reduce_scatter_tensor)"
_COLLECTIVE = "not (send or batch_isend_irecv)"

_WRONG_RESULTS = (
    KnownFault(
        cases="strided and (broadcast or all_reduce or reduce or scatter or reduce_scatter)",
        summary="Strides are ignored: all_reduce, broadcast and others give wrong values on x[:, ::2].",
        link=f"{_ISSUES}/192920",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases=f"mixed and (broadcast or all_reduce or reduce or scatter or {_REDUCE_SCATTER})",
        summary="Ranks that pass different layouts to broadcast, scatter or a reduction get permuted values.",
        link=f"{_ISSUES}/24836",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases="bool and sum",
        summary="SUM on bool stores a byte above 1.",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases="all_gather_into_tensor and mixed_dtypes",
        summary="Coalesced gathers of different dtypes are all converted to one, which changes their values.",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases="reduce_scatter_tensor and scalar",
        summary="reduce_scatter_tensor into a 0-dim tensor is a segmentation fault.",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases=f"(poll and (send or batch_isend_irecv)) or ((poll or wait_twice) and {_REDUCE_SCATTER})",
        summary="is_completed() stays false for sends, receives and reduce_scatter.",
        link=f"{_ISSUES}/30723",
        versions=_ALWAYS,
    ),
)

_REFUSALS = (
    KnownFault(
        cases="requires_grad and (reduce_scatter_tensor or all_to_all)",
        summary="reduce_scatter_tensor and all_to_all refuse an input that requires a gradient.",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases=f"int16 and {_COLLECTIVE}",
        summary="Collectives refuse int16.",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases=f"(float8_e4m3fn or float8_e5m2) and {_COLLECTIVE}",
        summary="Collectives refuse float8.",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases="all_gather_into_tensor and (stacked or scalar)",
        summary="all_gather_into_tensor refuses a stacked output, and so a 0-dim input.",
        link="https://github.com/pytorch/pytorch/pull/178844",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases="all_to_all and (uneven or zero_splits)",
        summary="all_to_all refuses a ragged list.",
        versions=_ALWAYS,
    ),
    KnownFault(
        cases="self_send",
        summary="A batch refuses a send to the rank itself.",
        link=f"{_ISSUES}/106164",
        versions=_ALWAYS,
    ),
)

# Seen on 2.8. Each range ends at the oldest release on which the fault is known to be gone.
_FIXED = (
    KnownFault(
        cases=f"{_REDUCE_SCATTER} and not (sum or bad_call)",
        summary="reduce_scatter and reduce_scatter_tensor return the SUM for AVG, MAX and every other op.",
        link=f"{_ISSUES}/162338",
        versions=_BEFORE_2_11,
    ),
    KnownFault(
        cases="fsdp2",
        summary="FSDP2's gradients are too large, because reduce_scatter_tensor ignores AVG.",
        link=f"{_ISSUES}/162338",
        versions=_BEFORE_2_11,
    ),
    KnownFault(
        cases="reduce_scatter_tensor and (stacked or (bad_call and size))",
        summary="reduce_scatter_tensor aborts the process on a stacked input, or one of the wrong size.",
        versions=_BEFORE_2_13,
    ),
    KnownFault(
        cases="gather and (strided or transposed or channels_last or mixed)",
        summary="gather gives wrong values for any tensor that is not contiguous.",
        versions=_BEFORE_2_11,
    ),
    KnownFault(
        cases="all_to_all and not bad_call",
        summary="all_to_all of lists is missing.",
        versions=_BEFORE_2_13,
    ),
    KnownFault(
        cases=f"(complex64 or complex128) and (broadcast or reduce or {_REDUCE_SCATTER}) and not bad_call",
        summary="broadcast, reduce and reduce_scatter refuse complex tensors.",
        versions=_BEFORE_2_13,
    ),
)

KNOWN_FAULTS = (*_WRONG_RESULTS, *_REFUSALS, *_FIXED)
