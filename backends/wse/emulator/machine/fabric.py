"""The shared state as Python sees it: laying it out, and the calls into native code."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from tcompiler.backends.wse.emulator.image import Image
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.machine import wiring
from tcompiler.backends.wse.emulator.machine.stepping import execute
from tcompiler.backends.wse.emulator.machine.wiring import Place, Stage
from tcompiler.backends.wse.emulator.settings import Settings
from tcompiler.native.memory import Array, address, require

_OPERATIONS_WORDS = (at.MAIN + 1) * at.OPERATION_WORDS


class Fabric:
    """`words` is the state. `operate` does the operation in its scratch record."""

    def __init__(self, image: Image, chip: Settings) -> None:
        self._image, self._chip, count = image, chip, len(image.tiles)
        groups = [wiring.places(image, pe) for pe in range(count)]
        self.places = [place for group in groups for part in group for place in part]
        sizes = [wiring.dimensions(chip, image, place) for place in self.places]
        rings = [1 << (most - 1).bit_length() for _, most, _ in sizes]
        slots = 1 << max(chip.hop_cycles, chip.ramp_cycles).bit_length()
        # Python pokes a PE for its core and for each stream, which then has one visit due.
        later = count * (2 + 2 * (len(image.streams_in) + len(image.streams_out)))
        self._size = at.FIXED_WORDS
        self._pes = self._reserve(count * at.PE_WORDS)
        self._buffers = self._reserve(len(self.places) * at.BUFFER_WORDS)
        self._operations = self._reserve(count * _OPERATIONS_WORDS)
        header = {
            at.WHEEL: self._reserve(slots * (count + 1)),
            at.WHEEL_MASK: slots - 1,
            at.WHEEL_ROW: count + 1,
            at.HEAP: self._reserve(2 * (later + 1)),
            at.POKES: self._reserve(2 * later),
            at.NOTICES: self._reserve(2 * len(self.places) + count + 1),
            at.ROUND_ROBIN: chip.round_robin,
            at.TOGETHER: chip.multicast_together,
            at.SHARED_CORE: chip.microthreads_share_core,
            at.FUSED: chip.fused_multiply_add,
            at.NOWHERE + at.CAPACITY: 1,
            at.NOWHERE + at.POPPED: -1,
            at.NOWHERE + at.PUSHED: -1,
        }
        ring = self._reserve(2 * sum(rings))
        require(8 * self._size, f"the fabric of {count:,} PEs")
        self._array = np.zeros(self._size, np.int64)
        self.words: Any = self._array.data
        for field, value in header.items():
            self.words[field] = int(value)
        self._offsets = {
            place: self._buffers + number * at.BUFFER_WORDS
            for number, place in enumerate(self.places)
        }
        for place, (capacity, _, delay), entries in zip(self.places, sizes, rings, strict=True):
            self._lay_buffer(place, capacity, delay, ring, entries)
            ring += 2 * entries
        for pe, (routed, _, streamed) in enumerate(groups):
            self._lay_pe(pe, routed, streamed)
        self._pokes: set[tuple[int, int]] = set()
        # Native code sees all memory as one array of bytes, which starts where the state does.
        ram = self._array.view(np.uint8)
        self.operate = execute.bound(self._array, ram, at.SCRATCH)
        self._advance = execute.bound(self._array, ram, 0)

    def _reserve(self, words: int) -> int:
        self._size += words
        return self._size - words

    def _lay_buffer(self, place: Place, capacity: int, delay: int, ring: int, entries: int) -> None:
        words, buffer, owner = self.words, self._offsets[place], self.record(place.pe)
        words[buffer + at.CAPACITY], words[buffer + at.DELAY] = capacity, delay
        words[buffer + at.RING], words[buffer + at.RING_MASK] = ring, entries - 1
        words[buffer + at.POPPED] = words[buffer + at.PUSHED] = -1
        words[buffer + at.OWNER], words[buffer + at.STREAM_INWARD] = owner, place.stage == "in"
        for link, target in dict(wiring.outputs(self._image, place)).items():
            words[buffer + at.LINKS] |= 1 << link
            words[buffer + at.TARGETS + link] = self._offsets[target] if target else at.NOWHERE
            if target and target.pe != place.pe:
                feeder = self._offsets[target] + at.FEEDERS
                while words[feeder]:
                    feeder += 1
                words[feeder] = owner
        words[buffer + at.UNSENT] = words[buffer + at.LINKS]

    def _lay_pe(self, pe: int, routed: list[Place], streamed: list[Place]) -> None:
        words, record = self.words, self.record(pe)
        words[record + at.OPERATIONS] = self._operations + pe * _OPERATIONS_WORDS
        words[record + at.STOLEN_AT] = -2
        for field, group in ((at.BUFFERS, routed), (at.STREAM_BUFFERS, streamed)):
            words[record + field] = self._offsets[group[0]] if group else 0
        for number, place in enumerate(routed):
            words[self._offsets[place] + at.BIT] = 1 << number

    def record(self, pe: int) -> int:
        return self._pes + pe * at.PE_WORDS

    def buffer(self, pe: int, colour: int, stage: Stage) -> int:
        key: Any = (pe, colour, stage)
        return self._offsets.get(key, at.NOWHERE)

    def place(self, buffer: int) -> Place:
        return self.places[(buffer - self._buffers) // at.BUFFER_WORDS]

    def is_operation(self, record: int) -> bool:
        return record >= self._operations

    def operation(self, record: int) -> tuple[int, int]:
        """The PE and the slot of an operation's record."""
        return divmod((record - self._operations) // at.OPERATION_WORDS, at.MAIN + 1)

    def where(self, memory: Any) -> int:
        """Where native code finds the first byte of a writable buffer."""
        first = ctypes.addressof((ctypes.c_char * 0).from_buffer(memory))
        return first - address(self._array)

    def set_depth(self, buffer: int, depth: int) -> None:
        """A queue of this depth now ends the ramp."""
        self.words[buffer + at.CAPACITY] = wiring.ramp_capacity(self._chip, depth)

    def arrival(self, buffer: int) -> int | None:
        """The cycle from which the first wavelet can be read, if there is one."""
        words = self.words
        if not words[buffer + at.COUNT]:
            return None
        return int(words[words[buffer + at.RING] + 2 * words[buffer + at.HEAD] + 1])

    def first_wavelet(self, buffer: int) -> int:
        words = self.words
        return int(words[words[buffer + at.RING] + 2 * words[buffer + at.HEAD]])

    def take(self, buffer: int, now: int) -> int:
        """The 32 bits of the first wavelet, for a data task."""
        words, wavelet = self.words, self.first_wavelet(buffer)
        words[buffer + at.HEAD] = words[buffer + at.HEAD] + 1 & words[buffer + at.RING_MASK]
        if words[buffer + at.COUNT] >= words[buffer + at.CAPACITY]:
            self.poke(words[buffer + at.OWNER], now)
        words[buffer + at.COUNT] -= 1
        return wavelet & 0xFFFF_FFFF

    def stream(
        self, buffer: int, place: int, count: int, due: float, cost: float, pes: int
    ) -> None:
        """Start to move words between a ramp and the host, one every `cost * pes` cycles."""
        words, one = self.words, 1 << at.FRACTION
        owner, cost = words[buffer + at.OWNER], round(cost * one)
        words[buffer + at.STREAM_PLACE], words[buffer + at.STREAM_LEFT] = place, count
        words[buffer + at.STREAM_COST], words[buffer + at.STREAM_PERIOD] = cost, cost * pes
        words[buffer + at.STREAM_DUE] = fixed = round(due * one)
        number = (buffer - words[owner + at.STREAM_BUFFERS]) // at.BUFFER_WORDS
        words[owner + at.STREAMING] |= 1 << number
        self.poke(owner, -(-fixed // one))

    def poke(self, record: int, cycle: int) -> None:
        """Have a PE visited in a cycle."""
        self._pokes.add((cycle, record))

    @property
    def is_active(self) -> bool:
        return bool(self._pokes or self.words[at.VISITS] or self.words[at.HEAP_SIZE])

    def advance(self, now: int, stop: int) -> tuple[int, list[int]]:
        """Pass cycles up to `stop` at most. Give the cycle reached, and the notices of the last."""
        words = self.words
        if self._pokes:
            entry, words[at.POKE_COUNT] = words[at.POKES], 2 * len(self._pokes)
            for cycle, record in sorted(self._pokes):
                words[entry], words[entry + 1] = cycle, record
                entry += 2
            self._pokes.clear()
        words[at.NOW], words[at.STOP], words[at.NOTICE_COUNT] = now, stop, 0
        self._advance()
        first = words[at.NOTICES]
        return words[at.NOW], words[first : first + words[at.NOTICE_COUNT]].tolist()

    def counters(self) -> Array:
        """A row for each PE: its element steps, and then its wavelets by link."""
        records = self._array[self._pes : self._buffers].reshape(-1, at.PE_WORDS)
        return records[:, at.STEPS :].copy()

    def occupied(self) -> Iterator[tuple[Place, int]]:
        """Each buffer that holds wavelets, and their number."""
        counts = self._array[self._buffers + at.COUNT : self._operations : at.BUFFER_WORDS]
        for number in np.flatnonzero(counts):
            yield self.places[number], int(counts[number])
