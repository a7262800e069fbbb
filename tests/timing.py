"""Ways to make something happen soon that still work in a process that is descheduled for a while."""

import threading
import time
from datetime import timedelta

from accel_plugins.bridge.backend import engine_backend


def shorten_timeout(group, seconds):
    """A timeout that is given to ``new_group`` would also limit the wait for the other ranks."""
    engine_backend(group).set_timeout(timedelta(seconds=seconds))


def soon(seconds, action, *arguments):
    """As ``threading.Timer``, but time in which the process doesn't run counts as one short nap."""

    def run():
        for _ in range(round(seconds / 0.01)):
            time.sleep(0.01)
        action(*arguments)

    threading.Thread(target=run).start()
