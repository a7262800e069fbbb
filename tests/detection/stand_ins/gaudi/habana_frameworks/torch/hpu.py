import os

acquired_card = None


def device_count():
    return int(os.environ.get("STAND_IN_DEVICES", "0"))


def is_available():
    return device_count() > 0


def synchronize():
    """The stand-in library's calls block, so nothing is left to wait for."""
