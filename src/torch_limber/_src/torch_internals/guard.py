"""A device guard that never calls Python.

Note [The device guard]
C++ asks a device's guard for the current device and stream, for every node of autograd's graph, from functions in
which any exception ends the process. PyTorch's guard for Python back ends answers through pybind11, which fails if an
exception is pending, and runs the handlers of signals before it reaches any method of ours.

With one device and one stream, each answer is the constant {PrivateUse1, index 0, stream 0}. It fits in two registers,
whether it is taken for a `DeviceType`, a `Device` or a `Stream`. So the guard gets a copy of its virtual table in which
those methods are one function of three instructions.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
import struct

import torch

from . import patches, patching

_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)  # type: ignore[call-overload]
#: mov eax, _TYPE; xor edx, edx; ret
_X86 = b"\xb8" + struct.pack("<I", _TYPE) + b"\x31\xd2" + b"\xc3"
#: mov w0, _TYPE; mov x1, 0; ret
_ARM = struct.pack("<3I", 0x52800000 | _TYPE << 5, 0xD2800001, 0xD65F03C0)
_ANSWERING = ("type", "exchangeDevice", "getDevice", "getStream", "getNewStream", "exchangeStream")
#: c10::impl::device_guard_impl_registry, which has a pointer for each type of device.
_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"
#: An object points past the first two entries of its table, which describe its class.
_HEADER = 2
#: More entries than the table has.
_Table = ctypes.c_void_p * 64
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


def make_native() -> None:
    """Changes the guard that has been registered for the device."""
    patching.apply(patches.GUARD)
    guard = (ctypes.c_void_p * (_TYPE + 1)).in_dll(ctypes.CDLL(torch._C.__file__), _REGISTRY)[_TYPE]
    its_table = ctypes.c_void_p.from_address(guard)
    table = _Table.from_buffer_copy(_Table.from_address((its_table.value or 0) - _HEADER * _POINTER_BYTES))
    answer = _executable(_X86 if platform.machine() == "x86_64" else _ARM)
    for name in _ANSWERING:
        table[_HEADER + patches.GUARD_METHODS.index(name)] = answer
    its_table.value = _immortal(table) + _HEADER * _POINTER_BYTES


def _executable(code: bytes) -> int:
    """The address of a copy of some machine code."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    page.write(code)
    address, libc = _immortal(ctypes.c_char.from_buffer(page)), ctypes.CDLL(None, use_errno=True)
    if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "this system forbids generated code, which limber and XLA both need")
    return address


def _immortal(data: ctypes.c_char | ctypes.Array[ctypes.c_void_p]) -> int:
    """The address of some memory, which is then never freed: C++ uses the guard even after Python has shut down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(data))
    return ctypes.addressof(data)
