"""Registers ``shm_transfer``: ``shm`` with only its ``transfer``, so that the engine derives the rest."""

import dataclasses
import pkgutil

import accel_plugins
from accel_plugins.api.capabilities import OPERATIONS
from accel_plugins.loading.registry import registry

shm = registry.find("shm")
native = pkgutil.resolve_name(shm.communicator) if isinstance(shm.communicator, str) else shm.communicator
collectives = [operation for operation in OPERATIONS if operation != "transfer"]


@accel_plugins.register
class ShmTransfer(accel_plugins.Plugin):
    name = "shm_transfer"
    device_type = "cpu"
    communicator = type("TransferOnly", (native,), dict.fromkeys([*collectives, "all_gather_bytes"]))
    capabilities = dataclasses.replace(
        shm.capabilities, ops={"transfer": shm.capabilities.supports("transfer")}
    )
