"""The level ``one-sided``: the memory pool, symmetric memory, windows and the fused operators.

A case here counts as evidence that data got from rank to rank only if its ``Needs`` has a dtype, so one that
checks a refusal leaves that out.
"""
