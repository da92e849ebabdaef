"""The records of `ternary.kernels.records`, as a kernel sees them."""

from typing import Any

from ternary.kernels.source.values import F32, I32, I64, Value
from ternary.kernels.source.vector import Emitter

_KINDS = {"float32": F32, "int32": I32, "int64": I64}


class Record:
    """A record in memory, with its fields as attributes. Each use of a field is a load."""

    _e: Emitter
    _fields: Any
    address: Value

    def __init__(self, e: Emitter, address: Value, fields: Any) -> None:
        vars(self).update(_e=e, _fields=fields, address=address)

    def address_of(self, name: str) -> Value:
        return self.address + self._fields[name][1]

    def __getattr__(self, name: str) -> Value:
        return self._e.scalar(self._kind(name), self.address_of(name))

    def __setattr__(self, name: str, value: Value | int) -> None:
        stored = value if isinstance(value, Value) else self._e.constant(self._kind(name), value)
        if stored.raw.type != self._kind(name):
            raise TypeError(f"the field {name} holds {self._kind(name)}, not {stored.raw.type}")
        self._e.store(self.address_of(name), stored)

    def _kind(self, name: str) -> Any:
        return _KINDS[str(self._fields[name][0])]
