"""The buffers that a layout's routes call for, and how they feed each other."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tcompiler.backends.wse.emulator.image import Direction, Image
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.settings import Settings

# A router's own buffer; or the queue and the ramp, on the way up from the core or down to it.
Stage = Literal["router", "out", "in"]

LINK_OF: dict[Direction, int] = {
    "NORTH": at.NORTH,
    "SOUTH": at.SOUTH,
    "EAST": at.EAST,
    "WEST": at.WEST,
    "RAMP": at.DOWN,
}
OPPOSITE: dict[Direction, Direction] = {
    "NORTH": "SOUTH",
    "SOUTH": "NORTH",
    "EAST": "WEST",
    "WEST": "EAST",
}
_STEPS = {"NORTH": (0, -1), "SOUTH": (0, 1), "EAST": (1, 0), "WEST": (-1, 0)}


class Place(NamedTuple):
    """Which buffer. PEs are numbered as the image's tiles are."""

    pe: int
    colour: int
    stage: Stage


def neighbour(image: Image, pe: int, side: Direction) -> int | None:
    east, south = _STEPS[side]
    x, y = pe % image.width + east, pe // image.width + south
    return y * image.width + x if 0 <= x < image.width and 0 <= y < image.height else None


def named(image: Image, pe: int) -> str:
    return f"PE ({pe % image.width}, {pe // image.width})"


def places(image: Image, pe: int) -> tuple[list[Place], list[Place], list[Place]]:
    """A PE's buffers: those that the router empties, those that it fills, and the host's."""
    routes = sorted(image.tiles[pe].routes.items())
    routed = [Place(pe, colour, "router") for colour, _ in routes]
    sent = [c for c, route in routes if "RAMP" in route.rx and c not in image.streams_out]
    received = [c for c, route in routes if "RAMP" in route.tx and c not in image.streams_in]
    streamed = [Place(pe, colour, "in") for colour in sorted(image.streams_in)]
    streamed += [Place(pe, colour, "out") for colour in sorted(image.streams_out)]
    routed += [Place(pe, colour, "out") for colour in sent]
    return routed, [Place(pe, colour, "in") for colour in received], streamed


def outputs(image: Image, place: Place) -> Iterator[tuple[int, Place | None]]:
    """Each link that a buffer sends on, and the buffer at its far end if that takes the wavelet."""
    pe, colour, stage = place
    if stage == "out" and colour not in image.streams_out:
        yield at.UP, Place(pe, colour, "router")
    elif stage == "router":
        for side in image.tiles[pe].routes[colour].tx:
            if side == "RAMP":
                yield at.DOWN, Place(pe, colour, "in")
                continue
            other = neighbour(image, pe, side)
            route = None if other is None else image.tiles[other].routes.get(colour)
            if other is not None and route is not None and OPPOSITE[side] in route.rx:
                yield LINK_OF[side], Place(other, colour, "router")
            else:
                yield LINK_OF[side], None


def misrouting(image: Image, place: Place) -> str:
    """Why a wavelet cannot leave this router."""
    pe, colour, _ = place
    route = image.tiles[pe].routes[colour]
    broken = {link for link, target in outputs(image, place) if target is None}
    side = next(side for side in route.tx if LINK_OF[side] in broken)
    going = f"a wavelet on colour {colour} goes {side} by the route at {route.site}"
    if (other := neighbour(image, pe, side)) is None:
        return f"{going}, and leaves the rectangle"
    if (there := image.tiles[other].routes.get(colour)) is None:
        return f"{going}, to {named(image, other)}, which has no route for that colour"
    return (
        f"{going}, to {named(image, other)}, which has no route for it from the {OPPOSITE[side]}: "
        f"the one at {there.site} receives from {', '.join(there.rx)}"
    )


def ramp_capacity(chip: Settings, depth: int) -> int:
    return depth + chip.ramp_cycles * chip.ramp_holds_wavelets


def dimensions(chip: Settings, image: Image, place: Place) -> tuple[int, int, int]:
    """The wavelets that a buffer holds at first and at most, and the cycles to get into it.

    The last cycle of the ramp up is a link of its own, which the colours share.
    """
    if place.stage == "router":
        held = chip.router_words + chip.hop_cycles - 1
        return held, held, chip.hop_cycles
    if place.stage == "out" and place.colour in image.streams_out:
        return chip.stream_buffer_words, chip.stream_buffer_words, chip.ramp_cycles
    depths = chip.input_depths if place.stage == "in" else chip.output_depths
    most = ramp_capacity(chip, max(*depths, chip.unnamed_queue_words))
    return ramp_capacity(chip, chip.unnamed_queue_words), most, chip.ramp_cycles
