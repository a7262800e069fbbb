"""``relay``: gloo carries the bytes, and the engine does the rest. Any device, any number of hosts.

It uses only gloo's send and receive, and works round these traits of gloo's:

- It can't be polled, so a thread waits for it. It can't be aborted, but an expired wait closes its
  connections, so ``abort`` lets one expire. A wait for a message that is half way is ended through torch's
  C++ symbols.
- It kills the process on a size mismatch, so collectives are compared first, and the user's messages start
  with a frame. A thread reads the frames of each peer that has been used; Python 3.12 can't start it in an
  ``atexit`` handler. Under a backlog, small messages share a packet.
- It sends nothing until it has heard of the receive. So receives for small packets are posted beforehand, and
  that for a large message without waiting for its frame if one like it has come before.
- All groups share one gloo device, on the first interface in ``GLOO_SOCKET_IFNAME``. Its thread spins while a
  connection is locked, so it runs under ``SCHED_BATCH``, and doesn't take the core of the lock's holder.
- It reports no death. Each rank keeps a receive posted for every peer's shutdown message, so a connection
  that closes without one is a death.
- Its Work would write to a profiler's events after they are freed, so record functions are off for each post.
- It would wait for ever for a peer that dies while connecting, so ``relay`` then connects to its own listener
  in that peer's place.
"""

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
