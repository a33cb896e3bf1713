"""Data that a library keeps where no snapshot can look: arrays, data frames, tensors, images and files in memory.

A change to one cannot be recorded as an edit. So each is read before and after, and a change is refused.
"""

import array
import hashlib
import io
from collections.abc import Iterator
from typing import Any

_STANDARD = (array.array, memoryview, io.BytesIO, io.StringIO)
# Other libraries' arrays may be on a disk or not yet computed, so that to read one could take hours.
_PACKAGES = frozenset(["numpy", "pandas", "polars", "torch", "PIL"])


def is_array(cls: type) -> bool:
    if issubclass(cls, _STANDARD):
        return True
    if not (hasattr(cls, "__array__") or hasattr(cls, "__array_interface__")) or cls.__name__ == "memmap":
        return False
    return any(str(it.__module__).partition(".")[0] in _PACKAGES for it in cls.__mro__)


def digest(value: Any) -> bytes:
    hashed = hashlib.sha256()
    try:
        for part in _contents(value):
            hashed.update(part if isinstance(part, bytes) else ascii(part).encode())
    except (ValueError, TypeError, RuntimeError):
        # It has been closed, or has no contents to give.
        return b""
    return hashed.digest()


def _contents(value: Any) -> Iterator[object]:
    cls = type(value)
    yield getattr(value, "shape", None), getattr(value, "dtype", None)
    if isinstance(value, io.BytesIO | io.StringIO):
        yield value.getvalue()
    elif hasattr(cls, "iloc"):
        # Column by column, as a whole frame of mixed types would be turned into objects.
        columns = [it for _, it in value.items()] if value.ndim == 2 else [value]
        for it in (*value.axes, *columns):
            yield from _contents(it.to_numpy())
    elif hasattr(cls, "tobytes"):
        yield value.tolist() if getattr(getattr(value, "dtype", None), "hasobject", False) else value.tobytes()
    elif hasattr(cls, "tolist"):
        yield value.tolist()
    else:
        yield getattr(value, "columns", None)
        yield from _contents(value.__array__())
