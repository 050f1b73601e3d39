"""What host scripts import from `cerebras.sdk.sdk_utils`."""

from typing import Any

import numpy as np

from tcompiler.backends.wse.emulator.host.arguments import whole
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.native.memory import Array

__all__ = ["calculate_cycles", "input_array_to_u32", "memcpy_view"]


def memcpy_view(arr: Array, datatype: Any) -> Array:
    """The low bits of each 32-bit item, as another type. Writing to it writes to `arr`."""
    kind = np.dtype(datatype)
    if not isinstance(arr, np.ndarray) or arr.itemsize != 4 or kind.itemsize not in (1, 2, 4):
        raise InvalidType("memcpy_view takes an array of 32-bit items, and a type of up to 32 bits")
    parts: Array = arr[..., np.newaxis].view(kind)
    return parts[..., 0]


def input_array_to_u32(np_arr: Array, sentinel: Any, fast_dim_sz: int) -> Array:
    """Flat 32-bit words. Unless `sentinel` is None, a 16-bit item gets its index above it."""
    items = np.ravel(np_arr)
    if items.itemsize == 4:
        return items.view(np.uint32).copy()
    if items.itemsize != 2:
        raise InvalidType(f"input_array_to_u32 takes items of 16 or 32 bits, not {items.dtype}")
    words = items.view(np.uint16).astype(np.uint32)
    if sentinel is not None:
        if whole(fast_dim_sz, "fast_dim_sz") < 1:
            raise InvalidValue(f"fast_dim_sz must be positive, not {fast_dim_sz}")
        words |= (np.arange(words.size) % fast_dim_sz).astype(np.uint32) << 16
    return words


def calculate_cycles(timestamp_buf: Array) -> int:
    """The cycles between two timestamps of 48 bits, which lie in three words."""
    content = np.asarray(timestamp_buf).tobytes()
    if len(content) != 12:
        raise InvalidValue(
            f"calculate_cycles takes three 32-bit words, not {counted(len(content), 'byte')}"
        )
    return int.from_bytes(content[6:], "little") - int.from_bytes(content[:6], "little")
