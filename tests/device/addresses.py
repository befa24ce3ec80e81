"""Reaching device memory as code outside torch does."""

import ctypes
import inspect

import rig
import torch

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_at(address, like):
    """The floats at an address, in a tensor that the engine does not manage."""
    storage = torch._C._construct_storage_from_data_pointer(address, rig.DEVICE, like.nbytes)
    return torch.empty(0, device=rig.DEVICE).set_(storage)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_ndim_and_dtype", ctypes.c_int32 * 4),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def address(self):
        return self.data + self.byte_offset


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )

    def delete(self):
        self.deleter(ctypes.addressof(self))


_Export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)


class _ExchangeTable(ctypes.Structure):
    _fields_ = (
        ("header", ctypes.c_void_p * 2),
        ("allocate", ctypes.c_void_p),
        ("export_managed", _Export),
        ("import_managed", ctypes.c_void_p),
        ("export_view", _Export),
    )


def _exchange_table(tensor):
    capsule = type(tensor).__dlpack_c_exchange_api__
    return _ExchangeTable.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))


def address_by_exchange(tensor):
    """Through DLPack's C exchange interface, as tvm-ffi passes a kernel's argument."""
    view = _DLTensor()
    assert _exchange_table(tensor).export_view(tensor, ctypes.addressof(view)) == 0
    return view.address


def export_by_exchange(tensor):
    """Likewise, but it owns the tensor until its `delete`."""
    managed = ctypes.POINTER(_ManagedTensor)()
    assert _exchange_table(tensor).export_managed(tensor, ctypes.addressof(managed)) == 0
    return managed.contents


def address_in_cpp(tensor):
    """As an extension takes it. Nothing in Python tells the engine."""
    capsule = inspect.unwrap(torch._C._to_dlpack)(tensor)
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")).address
