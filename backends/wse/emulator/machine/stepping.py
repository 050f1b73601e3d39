"""The passing of cycles: routers, fabric operations and host streams. This runs as native code.

A PE is visited only in a cycle in which something there may move. Whatever moves in a cycle shows
in the next at the soonest, so the order of visits does not matter.
"""

from typing import Any

import numpy as np

from tcompiler.backends.wse.emulator.machine import arithmetic
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.machine.arithmetic import (
    all_elements,
    load,
    next_element,
    store,
)
from tcompiler.native.routine import Routine

# Python must get its turn now and then, to notice Ctrl-C.
_VISITS_A_CALL = 1 << 20
# Streams are of whole words. A literal would have `load` and `store` compiled once more.
_WORD: Any = np.int64(1)


def _wake(state: Any, pe: int, cycle: int) -> None:
    slot = cycle & state[at.WHEEL_MASK]
    if not state[pe + at.ALARMS] >> slot & 1:
        state[pe + at.ALARMS] |= 1 << slot
        row = state[at.WHEEL] + slot * state[at.WHEEL_ROW]
        state[row] += 1
        state[row + state[row]] = pe
        state[at.VISITS] += 1


def _wake_later(state: Any, pe: int, cycle: int) -> None:
    heap, child = state[at.HEAP], state[at.HEAP_SIZE] + 1
    state[at.HEAP_SIZE] = child
    while child > 1 and state[heap + (child & -2)] > cycle:
        state[heap + 2 * child] = state[heap + (child & -2)]
        state[heap + 2 * child + 1] = state[heap + (child | 1)]
        child >>= 1
    state[heap + 2 * child], state[heap + 2 * child + 1] = cycle, pe


def _take_earliest(state: Any) -> Any:
    heap, size = state[at.HEAP], state[at.HEAP_SIZE]
    earliest, cycle, pe = state[heap + 3], state[heap + 2 * size], state[heap + 2 * size + 1]
    state[at.HEAP_SIZE], parent = size - 1, 1
    while 2 * parent < size:
        child = 2 * parent
        if child + 1 < size and state[heap + 2 * child + 2] < state[heap + 2 * child]:
            child += 1
        if state[heap + 2 * child] >= cycle:
            break
        state[heap + 2 * parent] = state[heap + 2 * child]
        state[heap + 2 * parent + 1] = state[heap + 2 * child + 1]
        parent = child
    state[heap + 2 * parent], state[heap + 2 * parent + 1] = cycle, pe
    return earliest


def _notify(state: Any, notice: int) -> None:
    state[state[at.NOTICES] + state[at.NOTICE_COUNT]] = notice
    state[at.NOTICE_COUNT] += 1


def _has_wavelet(state: Any, buffer: int, now: int) -> Any:
    if state[buffer + at.COUNT] == 0:
        return False
    return state[state[buffer + at.RING] + 2 * state[buffer + at.HEAD] + 1] <= now


def _has_room(state: Any, buffer: int, now: int) -> Any:
    held = state[buffer + at.COUNT] + (state[buffer + at.POPPED] == now)
    return held - (state[buffer + at.PUSHED] == now) < state[buffer + at.CAPACITY]


def _pop(state: Any, buffer: int, now: int) -> Any:
    head, count = state[buffer + at.HEAD], state[buffer + at.COUNT]
    if count >= state[buffer + at.CAPACITY]:
        feeder = buffer + at.FEEDERS
        while state[feeder]:
            _wake(state, state[feeder], now + 1)
            feeder += 1
    if count == 1:
        state[state[buffer + at.OWNER] + at.WAITING] &= ~state[buffer + at.BIT]
    state[buffer + at.HEAD] = head + 1 & state[buffer + at.RING_MASK]
    state[buffer + at.COUNT], state[buffer + at.POPPED] = count - 1, now
    return state[state[buffer + at.RING] + 2 * head]


def _push(state: Any, source: int, buffer: int, wavelet: int, now: int, arrival: int) -> None:
    if buffer == at.NOWHERE or state[buffer + at.PUSHED] == now:
        if not state[at.FAULT_TARGET]:
            state[at.FAULT_TARGET], state[at.FAULT_WAVELET] = buffer, wavelet
            _notify(state, source * at.NOTICE_KINDS + at.MISROUTED)
        return
    count, owner = state[buffer + at.COUNT], state[buffer + at.OWNER]
    tail = state[buffer + at.HEAD] + count & state[buffer + at.RING_MASK]
    entry = state[buffer + at.RING] + 2 * tail
    state[entry], state[entry + 1] = wavelet, arrival
    state[buffer + at.COUNT], state[buffer + at.PUSHED] = count + 1, now
    state[owner + at.WAITING] |= state[buffer + at.BIT]
    _wake(state, owner, arrival)
    if state[buffer + at.LISTENING]:
        state[buffer + at.LISTENING] = 0
        _notify(state, buffer * at.NOTICE_KINDS + at.ARRIVED)


def _route(state: Any, pe: int, now: int) -> Any:
    """Give each link to the colour that has waited longest since its last wavelet left."""
    used, candidates = 0, state[pe + at.WAITING]
    while candidates:
        chosen, links, buffer, rest = 0, 0, state[pe + at.BUFFERS], candidates
        while rest:
            if rest & 1:
                wanted, free = state[buffer + at.UNSENT], 0
                if _has_wavelet(state, buffer, now):
                    for link in range(at.LINK_COUNT):
                        if (wanted & ~used) >> link & 1:
                            free |= _has_room(state, state[buffer + at.TARGETS + link], now) << link
                if free == 0 or (state[at.TOGETHER] and free != wanted):
                    candidates ^= state[buffer + at.BIT]
                elif chosen == 0 or (
                    state[at.ROUND_ROBIN] and state[buffer + at.POPPED] < state[chosen + at.POPPED]
                ):
                    chosen, links = buffer, free
            rest >>= 1
            buffer += at.BUFFER_WORDS
        if chosen:
            used |= links
            candidates ^= state[chosen + at.BIT]
            wavelet = state[state[chosen + at.RING] + 2 * state[chosen + at.HEAD]]
            for link in range(at.LINK_COUNT):
                if links >> link & 1:
                    target = state[chosen + at.TARGETS + link]
                    delay = 1 if link == at.UP else state[target + at.DELAY]
                    _push(state, chosen, target, wavelet, now, now + delay)
                    state[pe + at.TRAFFIC + link] += 1
                    state[at.EVENTS] += 1
            state[chosen + at.UNSENT] ^= links
            if state[chosen + at.UNSENT] == 0:
                state[chosen + at.UNSENT] = state[chosen + at.LINKS]
                _pop(state, chosen, now)
    return used != 0


def _can_step(state: Any, operation: int, now: int) -> Any:
    for operand in range(operation + at.DESTINATION, operation + at.THIRD, at.OPERAND_WORDS):
        if state[operand + at.MODE] == at.FABRIC:
            if operand == operation + at.DESTINATION:
                if not _has_room(state, state[operand + at.PLACE], now):
                    return False
            elif not _has_wavelet(state, state[operand + at.PLACE], now):
                return False
    return True


def _step(state: Any, ram: Any, pe: int, now: int) -> Any:
    """One element of one operation. They take turns, and alternate with a running task."""
    slot, operation = state[pe + at.TURN], 0
    for _ in range(at.MAIN + 1):
        slot = slot + 1 if slot < at.MAIN else 0
        candidate = state[pe + at.OPERATIONS] + slot * at.OPERATION_WORDS
        if state[pe + at.LIVE] >> slot & 1 and _can_step(state, candidate, now):
            operation = candidate
            break
    if operation == 0:
        return False
    if now < state[pe + at.DUE] and state[at.SHARED_CORE]:
        if state[pe + at.STOLEN_AT] == now - 1:
            return True
        state[pe + at.STOLEN_AT] = now
        state[pe + at.DUE] += 1
    state[pe + at.TURN] = slot
    state[pe + at.STEPS] += 1
    state[at.EVENTS] += 1
    for operand in range(operation + at.FIRST, operation + at.THIRD, at.OPERAND_WORDS):
        if state[operand + at.MODE] == at.FABRIC:
            state[operand + at.VALUE] = _pop(state, state[operand + at.PLACE], now)
    wavelet = next_element(state, ram, operation) | state[operation + at.ORIGIN] << 32
    if state[operation + at.DESTINATION + at.MODE] == at.FABRIC:
        buffer = state[operation + at.DESTINATION + at.PLACE]
        wavelet |= state[operation + at.DESTINATION + at.STRIDE]
        _push(state, operation, buffer, wavelet, now, now + state[buffer + at.DELAY])
    if state[operation + at.DONE] == state[operation + at.EXTENT]:
        state[pe + at.LIVE] ^= 1 << slot
        _notify(state, operation * at.NOTICE_KINDS + at.ENDED)
    return True


def _stream(state: Any, ram: Any, pe: int, now: int) -> Any:
    """Move a word for each host stream whose share of the channels allows one."""
    moved, buffer, bit = False, state[pe + at.STREAM_BUFFERS], 1
    while bit <= state[pe + at.STREAMING]:
        inward, due = state[buffer + at.STREAM_INWARD], state[buffer + at.STREAM_DUE]
        possible = _has_room(state, buffer, now) if inward else _has_wavelet(state, buffer, now)
        if state[pe + at.STREAMING] & bit and due <= now << at.FRACTION and possible:
            moved, place = True, state[buffer + at.STREAM_PLACE]
            if inward:
                _push(state, buffer, buffer, load(ram, place, _WORD), now, now + 1)
            else:
                store(ram, place, _WORD, _pop(state, buffer, now))
            state[pe + at.TRAFFIC + at.UP - inward] += 1
            state[at.EVENTS] += 1
            state[at.STREAMED_OUT - inward] += state[buffer + at.STREAM_COST]
            state[buffer + at.STREAM_PLACE] = place + 4
            state[buffer + at.STREAM_LEFT] -= 1
            if state[buffer + at.STREAM_LEFT]:
                period = state[buffer + at.STREAM_PERIOD] * state[at.STREAMS_OUT - inward]
                due = max(due, now - 1 << at.FRACTION) + period
                state[buffer + at.STREAM_DUE] = due
                _wake_later(state, pe, -(-due >> at.FRACTION))
            else:
                state[pe + at.STREAMING] ^= bit
                _notify(state, buffer * at.NOTICE_KINDS + at.STREAMED)
        bit <<= 1
        buffer += at.BUFFER_WORDS
    return moved


def _advance(state: Any, ram: Any) -> None:
    now, visits, heap = state[at.NOW], 0, state[at.HEAP]
    for poke in range(state[at.POKES], state[at.POKES] + state[at.POKE_COUNT], 2):
        _wake_later(state, state[poke + 1], state[poke])
    state[at.POKE_COUNT] = 0
    while now < state[at.STOP] and state[at.NOTICE_COUNT] == 0 and visits < _VISITS_A_CALL:
        while state[at.HEAP_SIZE] and state[heap + 2] <= now:
            _wake(state, _take_earliest(state), now)
        if state[at.VISITS] == 0:
            if state[at.HEAP_SIZE] == 0:
                break
            now = min(state[heap + 2], state[at.STOP])
            continue
        slot = now & state[at.WHEEL_MASK]
        row = state[at.WHEEL] + slot * state[at.WHEEL_ROW]
        for entry in range(row + 1, row + 1 + state[row]):
            pe = state[entry]
            state[pe + at.ALARMS] ^= 1 << slot
            moved = _route(state, pe, now)
            if state[pe + at.LIVE]:
                moved |= _step(state, ram, pe, now)
            if state[pe + at.STREAMING]:
                moved |= _stream(state, ram, pe, now)
            if moved:
                _wake(state, pe, now + 1)
        visits += state[row]
        state[at.VISITS] -= state[row]
        state[row] = 0
        now += 1
    state[at.NOW] = now


def _execute(state: Any, ram: Any, operation: int) -> int:
    """Do a whole operation on memory. Without one, pass cycles until there is a notice."""
    if operation:
        all_elements(state, ram, operation)
        state[at.EVENTS] += 1
    else:
        _advance(state, ram)
    return 0


execute = Routine(_execute, uses=(at, arithmetic))
