"""Python's values and errors as tagged JSON. A value comes back equal and of the same type, or is refused."""

from .classes import Hints, Misfit
from .decode import decode
from .encode import Default, Secret, Written, encode, encode_plain
from .errors import decode_error, encode_error
from .history import History

__all__ = [
    "Default",
    "Hints",
    "History",
    "Misfit",
    "Secret",
    "Written",
    "decode",
    "decode_error",
    "encode",
    "encode_error",
    "encode_plain",
]
