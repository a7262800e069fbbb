"""Cases that end in ways that a run has to survive."""

import time

from accel_plugins import Case


def raising(error):
    def run(context):
        raise error

    return run


def slow(context):
    time.sleep(0.2)


def cases(setting):
    for error in (SystemExit(3), KeyboardInterrupt("from the case"), BaseException("\x00 <b>odd</b>")):
        yield Case(op="odd", variant=type(error).__name__, run=raising(error))
    yield from (Case(op="slow", variant=str(number), run=slow) for number in range(1000))
