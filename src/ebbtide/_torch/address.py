"""What ``data_ptr()`` returns on a device, where eviction makes storages reuse addresses."""

from typing import Any


class Address(int):
    """The true address of a storage that has moved in this step, or lies where another one was.

    Programs compare addresses to find tensors that share memory, as checkpoints do for tied
    weights. So this never equals an address of another storage. A storage's own address also equals
    the ones that it had before. A tensor's does not, since code that caches addresses compares
    them to learn whether they still hold. Everything but equality sees the plain number.
    """

    _storage: tuple[int, int, int, bool]

    def __new__(
        cls, value: int, start: int, size: int, identity: int, of_storage: bool
    ) -> "Address":
        """``identity`` is the number that stands for ``start``, where the storage now begins."""
        address = super().__new__(cls, value)
        address._storage = start, size, identity, of_storage
        return address

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int):
            return NotImplemented
        return _identity(self) == _identity(other) and (
            int(self) == int(other) or _is_of_storage(self) or _is_of_storage(other)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __add__(self, offset: int) -> int:
        return self._within_storage(super().__add__(offset))

    __radd__ = __add__

    def __sub__(self, offset: int) -> int:
        return self._within_storage(super().__sub__(offset))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def _within_storage(self, value: int) -> int:
        start, size, *_ = self._storage
        inside = isinstance(value, int) and start <= value <= start + size
        return Address(value, *self._storage) if inside else value


def _identity(address: int) -> int:
    if not isinstance(address, Address):
        return address
    start, _, identity, _ = address._storage
    return int(address) - start + identity


def _is_of_storage(address: int) -> bool:
    return isinstance(address, Address) and address._storage[3]
