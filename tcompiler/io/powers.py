"""Powers of ten in binary, for converting between text and floating point."""

import functools

import numpy as np

from tcompiler.native.memory import Array

# Reading needs exponents from -342 to 308, and writing from -292 to 340.
_REACH = 342


@functools.cache
def powers_of_ten() -> Array:
    """Three words for each exponent q, from `3 * q` on. Negative q lie before the array's start.

    They are the leading 128 bits of 10^q, rounded down, high word first; then floor(log2(10^q)).
    """
    words = []
    for exponent in range(-_REACH, _REACH + 1):
        power = 10 ** abs(exponent)
        if exponent >= 0:
            log = power.bit_length() - 1
            leading = (power << 127) >> log
        else:
            log = -power.bit_length()
            leading = (1 << (127 - log)) // power
        words += [*divmod(leading, 1 << 64), log % (1 << 64)]
    return np.array(words, np.uint64)[3 * _REACH :]
