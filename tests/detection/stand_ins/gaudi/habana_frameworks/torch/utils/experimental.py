import ctypes
import os

_library = ctypes.CDLL(os.environ["ACCEL_PLUGINS_HCCL_LIBRARY"])
_library.lockAddress.argtypes = [ctypes.c_void_p]
_library.lockAddress.restype = ctypes.c_void_p


def _data_ptr(tensor):
    return _library.lockAddress(tensor.data_ptr())


def _compute_stream():
    return 0x5EED
