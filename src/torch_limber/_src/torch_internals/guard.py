"""The device guard, which C++ calls from places where any exception ends the process.

It is asked for its type even while C++ unwinds from an exception in backward, with that exception still pending. And
Ctrl-C is raised wherever bytecode runs. So the answer is put together from C functions alone, the first of which takes
a pending exception out of the way.
"""

import ctypes
import itertools
import threading
from typing import TypeAlias

import torch

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
#: The addresses of an exception's type, value and traceback.
_Exception = ctypes.c_void_p * 3
#: What `PyErr_Fetch` returned, and what it wrote.
_Fetched: TypeAlias = tuple[None, bytes]
_fetch, _restore = ctypes.pythonapi["PyErr_Fetch"], ctypes.pythonapi["PyErr_Restore"]
_fetch.restype, _restore.restype, _restore.argtypes = None, None, [ctypes.c_void_p] * 3


class _Swallowed(threading.local):
    error: BaseException | None = None


#: The exception that the guard last took, for backward to raise again.
swallowed = _Swallowed()


class _Answers(dict[_Fetched, torch._C._autograd.DeviceType]):
    def __missing__(self, fetched: _Fetched) -> torch._C._autograd.DeviceType:
        try:
            _restore(*_Exception.from_buffer_copy(fetched[1]))
        except BaseException as error:
            swallowed.error = error
        return _DEVICE_TYPE


_taken = _Exception()
_places = [ctypes.byref(_taken, i * ctypes.sizeof(ctypes.c_void_p)) for i in range(3)]
_fetches = zip(itertools.starmap(_fetch, itertools.repeat(tuple(_places))), map(bytes, itertools.repeat(_taken)))
_answers = _Answers({(None, bytes(_taken)): _DEVICE_TYPE})


class Guard(torch._C._acc.DeviceGuard):
    type_ = map(_answers.__getitem__, _fetches).__next__  # type: ignore[assignment]
