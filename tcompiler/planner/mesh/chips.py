"""What the planner takes a chip to be. The emulator has settings of its own, and checks these."""

import math

from tcompiler.records import record

# Of 48 KB, with 6 KB kept for the host interface, a small kernel and the stack.
DATA_BYTES = 43_008
MOST_CHANNELS = 16

# The cycles that it takes to start each of these.
OPERATION, TASK, LAUNCH, HOST_COPY = 15, 6, 34, 50
# Up one ramp and down another, with an element's step.
RAMPS = 5
_WORDS_IN, _WORDS_OUT = 0.87, 0.30


@record
class Chip:
    """`mesh` is the largest rectangle that the host interface leaves. `peak` is words a cycle."""

    name: str
    mesh: tuple[int, int]
    megahertz: int
    hop_cycles: int
    peak: int


CHIPS = {
    "wse2": Chip("WSE-2", (750, 994), 850, 1, 2),
    "wse3": Chip("WSE-3", (755, 1170), 875, 2, 4),
}


def copy_cycles(words: int, block: tuple[int, int], *, inward: bool) -> int:
    """One host copy of so many words for each PE of a block. Each row of PEs has a channel."""
    width, height = block
    rate = (_WORDS_IN if inward else _WORDS_OUT) * min(height, MOST_CHANNELS)
    return HOST_COPY + math.ceil(words * width * height / rate)
