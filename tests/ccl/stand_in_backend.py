"""The strict stand-in for NCCL as a backend for the suite, declared as ``pynccl`` is."""

from accel_plugins import CclCommunicator, CclPlugin, CclTable, register


class Library(CclCommunicator):
    table = CclTable(
        libraries=["libstandin.so"],
        path_variable="STAND_IN_LIBRARY",
        prefix="standin",
        reduce_dtypes=("int32", "int64", "float32", "float64", "bfloat16"),
        in_progress=7,
        nonblocking=True,
        ordered_launches=True,
    )

    def stream(self):
        return 1


@register
class StandIn(CclPlugin):
    name, device_type, communicator = "standin", "cpu", Library
