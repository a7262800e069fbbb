"""``relay``: gloo carries the bytes, and the engine does the rest. Any device, any number of hosts."""

from accel_plugins import Capabilities, Plugin, Support


class Relay(Plugin):
    """It has only ``transfer``, so every collective is derived."""

    name = "relay"
    device_type = "cpu"
    any_device = True
    default_for_device = False
    communicator = "accel_relay.communicator:RelayCommunicator"
    environment = ("GLOO_SOCKET_IFNAME",)
    evidence = "cpu library"
    capabilities = Capabilities(
        ops={"transfer": Support()},
        supports_splitting=True,
        tags=True,
        any_source=True,
        abort=True,
        independent_p2p=True,
        always_check=True,
        checks_messages=True,
        # Bruck's algorithm would need a chunk's parts side by side, which takes a copy.
        algorithms={"all_gather": lambda nbytes, ranks: "direct" if nbytes >= 256 << 10 else None},
    )
