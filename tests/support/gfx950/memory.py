"""Global memory and LDS. Both take an array of byte addresses."""

import numpy as np
import torch

from support.gfx950.assembly import EmulationError


def _storage_and_offsets(tensor):
    """The tensor's whole allocation as bytes, and which of them are its elements."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    elements = np.array(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        elements = elements[..., None] + np.arange(size) * stride
    return storage, (elements[..., None] * tensor.itemsize + np.arange(tensor.itemsize)).ravel()


class GlobalMemory:
    """A copy of some CPU tensors' elements, at their own addresses. Even the gaps in a strided view do not exist."""

    def __init__(self, tensors):
        self._parts = [_storage_and_offsets(tensor) for tensor in tensors]
        addresses = np.concatenate([storage.ctypes.data + offsets for storage, offsets in self._parts])
        self._addresses, first = np.unique(addresses, return_index=True)
        self._bytes = np.concatenate([storage[offsets] for storage, offsets in self._parts])[first]

    def _find(self, addresses):
        index = self._addresses[:-1].searchsorted(addresses)
        if (missing := self._addresses[index] != addresses).any():
            raise EmulationError(f"out-of-bounds access to global address {addresses[missing][0]:#x}")
        return index

    def read(self, addresses):
        return self._bytes[self._find(addresses)]

    def write(self, addresses, data):
        self._bytes[self._find(addresses)] = data

    def copy_back(self):
        for storage, offsets in self._parts:
            storage[offsets] = self.read(storage.ctypes.data + offsets)


class BlankMemory(GlobalMemory):
    """Outside its tensors it reads as zeros, and it forgets what is written."""

    def read(self, addresses):
        return (
            super().read(addresses) if np.isin(addresses, self._addresses).all() else np.zeros_like(addresses, np.uint8)
        )

    def write(self, addresses, data):
        pass


class LocalMemory:
    def __init__(self, size):
        self._bytes = np.full(size, 0xFF, np.uint8)

    def _checked(self, addresses):
        if addresses.size and not 0 <= addresses.min() <= addresses.max() < len(self._bytes):
            raise EmulationError(f"out-of-bounds access to LDS of {len(self._bytes)} bytes, up to {addresses.max()}")
        return addresses

    def read(self, addresses):
        return self._bytes[self._checked(addresses)]

    def write(self, addresses, data):
        self._bytes[self._checked(addresses)] = data
