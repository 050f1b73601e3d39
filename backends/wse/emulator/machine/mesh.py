"""The whole machine, and the loop that runs it."""

from collections.abc import Callable

from tcompiler.backends.wse.emulator.faults import Fault, located
from tcompiler.backends.wse.emulator.image import Image
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.machine import wiring
from tcompiler.backends.wse.emulator.machine.clock import Clock
from tcompiler.backends.wse.emulator.machine.core import Core
from tcompiler.backends.wse.emulator.machine.fabric import Fabric
from tcompiler.backends.wse.emulator.settings import Settings
from tcompiler.native.memory import require

# What Python takes at the least for a core and its code.
_CORE_BYTES = 8_000


class Mesh:
    """In each cycle the cores act first, and then the fabric.

    `on_streamed` is called with a buffer whose host stream has moved its last word.
    """

    def __init__(self, image: Image, chip: Settings, timeline: bool = False) -> None:
        count = len(image.tiles)
        size = sum(_CORE_BYTES + len(tile.memory) for tile in image.tiles)
        require(size, f"the memory of {count:,} PEs")
        self.image, self.chip = image, chip
        self.clock = Clock(chip.max_cycles, [] if timeline else None)
        self.fabric = Fabric(image, chip)
        self.cores = [Core(self.clock, self.fabric, image, chip, pe) for pe in range(count)]
        self.on_streamed: Callable[[int], None] = lambda buffer: None
        for core in self.cores:
            if core.activated or core.readers:
                self.clock.at(0, core.wake)

    def run(self, done: Callable[[], object], stop: int) -> bool:
        """Run until `done()` or the cycle `stop`. False if all comes to rest before either."""
        clock, fabric, times = self.clock, self.fabric, self.clock.times
        while True:
            clock.ring()
            if done() or clock.now >= stop:
                return True
            until = min(times[0], stop) if times else stop
            if fabric.is_active:
                clock.now, notices = fabric.advance(clock.now, until)
                for notice in notices:
                    self._heed(*divmod(notice, at.NOTICE_KINDS))
            elif times:
                clock.now = until
            else:
                return False

    def _heed(self, record: int, kind: int) -> None:
        if kind == at.ENDED:
            pe, slot = self.fabric.operation(record)
            self.cores[pe].end(slot)
        elif kind == at.ARRIVED:
            self.clock.at(self.clock.now, self.cores[self.fabric.place(record).pe].wake)
        elif kind == at.STREAMED:
            self.on_streamed(record)
        else:
            raise self._misrouted(record)

    def _misrouted(self, source: int) -> Fault:
        fabric, image = self.fabric, self.image
        target, wavelet = fabric.words[at.FAULT_TARGET], fabric.words[at.FAULT_WAVELET]
        if fabric.is_operation(source):
            pe, slot = fabric.operation(source)
            colour = self.cores[pe].live[slot].ports[0].colour
            route = image.tiles[pe].routes.get(colour)
            cause = f"a wavelet is sent on colour {colour}, which has no route here"
            if route is not None:
                cause += f" from the RAMP: the one at {route.site} receives from "
                cause += ", ".join(route.rx)
        elif target == at.NOWHERE:
            place = fabric.place(source)
            pe, cause = place.pe, wiring.misrouting(image, place)
        else:
            pe, colour, _ = fabric.place(target)
            cause = f"two rx directions deliver colour {colour} in the same cycle"
            if route := image.tiles[pe].routes.get(colour):
                cause += f", by the route at {route.site} from {', '.join(route.rx)}"
        sender, site = "the host", None
        if origin := list(self.clock.origins)[wavelet >> 32]:
            sender, site = wiring.named(image, origin[0]), origin[1].site
        place_and_time = f"{wiring.named(image, pe)}, cycle {self.clock.now - 1}"
        return Fault(located(f"{place_and_time}: {cause}; the sender is {sender}", site))
