"""Backends that are ``shm`` but for one planted fault. Importing ``backends`` registers them."""

from conformance.planted import calls, completion, messages, values  # noqa: F401
from conformance.planted.planting import FAULTS

__all__ = ["FAULTS"]
