"""include/kspy/kspy.h through ctypes, for the scripts that the tests trace."""

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p

api = ctypes.CDLL(os.environ["TEST_LIBRARY"])
api.kspy_last_error.restype = c_char_p


class Param(ctypes.Structure):
    _fields_ = (("offset", c_uint32), ("size", c_uint32), ("type", c_char_p))


class Kernel(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("symbol", "signature", "label")),
        ("params", POINTER(Param)),
        ("param_count", c_size_t),
        ("packed_size", c_size_t),
        ("image", c_void_p),
        ("image_size", c_size_t),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", POINTER(Kernel)),
        ("arguments", c_void_p),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("status", c_int),
        ("stream", c_void_p),
    )


def find(handle):
    kernel = POINTER(Kernel)()
    assert api.kspy_find_driver_kernel(handle, byref(kernel)) == 0, api.kspy_last_error()
    return kernel.contents


def on_launch(function):
    on_launch.callback = ctypes.CFUNCTYPE(None, POINTER(Launch), c_void_p)(
        lambda launch, _: function(launch.contents)
    )
    api.kspy_set_launch_callback(on_launch.callback, None)
