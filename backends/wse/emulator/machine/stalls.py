"""Who waits for what, when the machine has come to rest."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.machine import wiring
from tcompiler.backends.wse.emulator.machine.core import Core
from tcompiler.backends.wse.emulator.machine.mesh import Mesh
from tcompiler.backends.wse.emulator.machine.queues import Live
from tcompiler.backends.wse.emulator.machine.wiring import Place
from tcompiler.errors import counted

_MOST_LINES, _MOST_NAMED = 40, 3

# What kind of line it is, and how to write it: tracing routes is too slow to do for every PE.
Finding = tuple[object, Callable[[], str]]


def listed(findings: Iterable[Finding]) -> str:
    """Indented lines. If they are many, each kind gets its share."""
    kinds: dict[object, list[tuple[int, Callable[[], str]]]] = defaultdict(list)
    for number, (kind, line) in enumerate(findings):
        kinds[kind].append((number, line))
    mixed = [entry for row in itertools.zip_longest(*kinds.values()) for entry in row if entry]
    lines = [line() for _, line in sorted(mixed[:_MOST_LINES])]
    if len(mixed) > len(lines):
        lines.append(f"and {len(mixed) - len(lines):,} more")
    return "".join(f"\n  {line}" for line in lines)


def unfinished(mesh: Mesh) -> Iterator[Finding]:
    for core in mesh.cores:
        for live in core.live.values():
            yield live.transfer.operation.site, _later(_operation, mesh, core, live)


def within_tasks(mesh: Mesh, cores: Iterable[Core]) -> Iterator[Finding]:
    """The operations that stall these cores."""
    for core in cores:
        if live := core.live.get(at.MAIN):
            yield live.transfer.operation.site, _later(_operation, mesh, core, live)


def unread(mesh: Mesh) -> Iterator[Finding]:
    """Wavelets that have come down a ramp, where nothing is there to read them."""
    for (pe, colour, stage), _ in mesh.fabric.occupied():
        core = mesh.cores[pe]
        read = [
            port.colour for live in core.live.values() for port in live.ports if port.stage == "in"
        ]
        if stage == "in" and colour not in (*read, *(each for each, _ in core.readers.values())):
            yield ("unread", colour), _later(_unread, mesh, core, colour)


def waiting(mesh: Mesh) -> Iterator[Finding]:
    """Operations, tasks and PEs that have not done their part."""
    yield from unfinished(mesh)
    for core in mesh.cores:
        name = wiring.named(mesh.image, core.pe)
        for task, bound in core.program.tasks.items():
            if not core.blocked >> task & 1:
                continue
            what = f"{name}, {bound.site}: task {bound.name} (id {task})"
            if core.activated >> task & 1:
                yield bound.site, _later(str, f"{what} is active but blocked")
            elif task in core.readers and mesh.fabric.arrival(core.readers[task][1]) is not None:
                line = f"{what} is blocked, with wavelets waiting on colour {core.readers[task][0]}"
                yield bound.site, _later(str, line)
        last = core.task_name + (f" ({core.site})" if core.site else "")
        if core.is_working and at.MAIN not in core.live:
            yield "running", _later(str, f"{name} is running {last}")
        elif core.holds_commands and not core.is_working:
            line = f"{name} is idle and never called unblock_cmd_stream(); it last ran {last}"
            yield "idle", _later(str, line)


def in_flight(mesh: Mesh) -> Iterator[Finding]:
    counts: Counter[tuple[int, int]] = Counter()
    for place, count in mesh.fabric.occupied():
        counts[place.pe, place.colour] += count
    for (pe, colour), count in counts.items():
        wavelets = "1 wavelet" if count == 1 else f"{count:,} wavelets"
        line = f"{wiring.named(mesh.image, pe)} holds {wavelets} on colour {colour}"
        yield colour, _later(str, line)


def _later(write: Callable[..., str], *arguments: object) -> Callable[[], str]:
    return lambda: write(*arguments)


def _unread(mesh: Mesh, core: Core, colour: int) -> str:
    line = f"{wiring.named(mesh.image, core.pe)} has wavelets on colour {colour} that nothing reads"
    for queue, task in core.program.tasks.items():
        if task.is_data and queue not in core.readers:
            line += (
                f"; the data task {task.name} ({task.site}) has no colour, since input queue "
                f"{queue} is not initialised by @initialize_queue"
            )
    return line


def _operation(mesh: Mesh, core: Core, live: Live) -> str:
    words, operation, needs = mesh.fabric.words, live.transfer.operation, []
    for port in live.ports:
        place, held = Place(core.pe, port.colour, port.stage), words[port.buffer + at.COUNT]
        if port.stage == "in" and not held:
            needs.append(f"to receive on colour {port.colour} ({_senders(mesh, place)})")
        elif port.stage == "out" and held >= words[port.buffer + at.CAPACITY]:
            needs.append(f"to send on colour {port.colour} ({_blockers(mesh, place)})")
    extent, done = words[live.record + at.EXTENT], words[live.record + at.DONE]
    state = f"waits {' and '.join(needs)}" if needs else f"is busy on colour {live.ports[0].colour}"
    return (
        f"{wiring.named(mesh.image, core.pe)}, {operation.site}: @{operation.name} {state}, "
        f"with {extent - done} of {counted(extent, 'element')} remaining"
    )


def _names(mesh: Mesh, pes: list[int]) -> str:
    names = ", ".join(wiring.named(mesh.image, pe) for pe in pes[:_MOST_NAMED])
    return names + f" and {len(pes) - _MOST_NAMED:,} more" * (len(pes) > _MOST_NAMED)


def _senders(mesh: Mesh, place: Place) -> str:
    """Follow the routes back to the ramps that could feed this one."""
    image, colour = mesh.image, place.colour
    if colour in image.streams_in:
        return "from the host"
    if mesh.fabric.buffer(*place) == at.NOWHERE:
        return "which has no route to this PE's RAMP"
    senders, trail, seen = [], [place.pe], {place.pe}
    for pe in trail:
        for side in image.tiles[pe].routes[colour].rx:
            if side == "RAMP":
                senders.append(pe)
            elif (other := wiring.neighbour(image, pe, side)) is not None and other not in seen:
                route = image.tiles[other].routes.get(colour)
                if route is not None and wiring.OPPOSITE[side] in route.tx:
                    trail.append(other)
                    seen.add(other)
    if senders:
        return f"from {_names(mesh, senders)}"
    return f"which no route brings to {_names(mesh, trail[-1:])}"


def _blockers(mesh: Mesh, place: Place) -> str:
    """Follow the full buffers to the ramps where they end."""
    if place.colour in mesh.image.streams_out:
        return "which the host is not reading"
    fabric, trail, seen = mesh.fabric, [place], {place}
    for here in trail:
        for _, target in wiring.outputs(mesh.image, here):
            if target is not None and target not in seen:
                buffer = fabric.buffer(*target)
                if fabric.words[buffer + at.COUNT] >= fabric.words[buffer + at.CAPACITY]:
                    trail.append(target)
                    seen.add(target)
    if ends := [here.pe for here in trail if here.stage == "in"]:
        return f"which is not being read at {_names(mesh, ends)}"
    return "whose route is full"
