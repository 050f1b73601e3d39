"""The event-driven fabric against a model that looks at every buffer in every cycle."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from tcompiler.backends.wse.emulator.faults import Site
from tcompiler.backends.wse.emulator.image import (
    Image,
    Instance,
    Operation,
    Program,
    Region,
    Route,
    Task,
    Tile,
    Transfer,
)
from tcompiler.backends.wse.emulator.machine.mesh import Mesh
from tcompiler.backends.wse.emulator.settings import settings_for

SITE = Site("traffic.csl", 1, 1, "")
STEPS = {"NORTH": (0, -1), "SOUTH": (0, 1), "EAST": (1, 0), "WEST": (-1, 0)}
BACK = {"NORTH": "SOUTH", "SOUTH": "NORTH", "EAST": "WEST", "WEST": "EAST"}
LINKS = [*STEPS, "RAMP", "UP"]
WIDTH, HEIGHT, LONGEST = 4, 3, 40
PES = [(x, y) for y in range(HEIGHT) for x in range(WIDTH)]
MEMORY = Region("memory", 0, 4 * 8 * LONGEST)


def random_traffic(rng):
    """A multicast tree for each colour, and for each PE its (start, colour, sends, length)."""
    routes, work = defaultdict(dict), defaultdict(list)
    for colour in range(rng.randint(2, 4)):
        source, length = rng.choice(PES), rng.randint(1, LONGEST)
        tree = {source: (["RAMP"], [])}
        for _ in range(rng.randint(0, 25)):
            (x, y), side = rng.choice(list(tree)[-3:]), rng.choice(list(STEPS))
            other = x + STEPS[side][0], y + STEPS[side][1]
            if other in PES and other not in tree:
                tree[x, y][1].append(side)
                tree[other] = [BACK[side]], []
        work[source].append((rng.randint(1, 30), colour, True, length))
        for pe, (rx, tx) in tree.items():
            if not tx or rng.random() < 0.3:
                tx.append("RAMP")
                work[pe].append((rng.choice([1, rng.randint(1, 90)]), colour, False, length))
            routes[pe][colour] = Route(tuple(rx), tuple(tx), SITE)
    return routes, {pe: sorted(work[pe]) for pe in PES}


def first_memory(pe):
    return np.arange(8 * LONGEST, dtype=np.uint32) + 1000 * PES.index(pe)


def emulated(routes, work, chip):
    def tile(pe):
        def task(core):
            for slot, (start, colour, sends, length) in enumerate(work[pe]):
                core.now = start
                ends = [(4 * slot * LONGEST, length, 1, MEMORY), (length, colour, None)]
                kinds = ("fabout", "mem1d") if sends else ("mem1d", "fabin")
                operands = tuple(ends[::-1] if sends else ends)
                yield Transfer(Operation("mov32", kinds, SITE, True), operands, None, None, slot)

        def bind(core, memory):
            return Instance({8: lambda: task(core)}, {}, {}, {})

        tasks = {8: Task("", False, SITE)}
        program = Program("", 0, tasks, frozenset([8]), frozenset(), {}, {}, {}, {})
        return Tile(program, routes[pe], first_memory(pe).tobytes(), bind)

    image = Image("wse2", WIDTH, HEIGHT, [*map(tile, PES)], [], frozenset(), frozenset(), [])
    mesh = Mesh(image, chip, timeline=True)
    mesh.clock.deadline = 10_000
    assert not mesh.run(lambda: False, 10_000)
    ends = {(PES[each.pe], each.lane): each.end for each in mesh.clock.slices if each.lane < 8}
    memory = [np.frombuffer(core.memory, np.uint32).tolist() for core in mesh.cores]
    return ends, memory, mesh.fabric.counters()[:, 1:].tolist()


def naive(routes, work, chip):
    held, left_at, sent = defaultdict(list), defaultdict(lambda: -1), defaultdict(set)
    memory = {pe: first_memory(pe).tolist() for pe in PES}
    done, turn, traffic, ends = Counter(), Counter(), Counter(), {}
    ramp = chip.unnamed_queue_words + chip.ramp_cycles * chip.ramp_holds_wavelets
    size = {"router": chip.router_words + chip.hop_cycles - 1, "in": ramp, "out": ramp}

    def outputs(pe, colour, stage):
        if stage == "out":
            return {"UP": ((pe, colour, "router"), 1)}
        return {
            side: ((pe, colour, "in"), chip.ramp_cycles)
            if side == "RAMP"
            else (((pe[0] + STEPS[side][0], pe[1] + STEPS[side][1]), colour, "router"), hop)
            for side in routes[pe][colour].tx
        }

    hop, now = chip.hop_cycles, 0
    while len(ends) < sum(map(len, work.values())):
        now += 1
        assert now < 10_000
        full = {key for key, queue in held.items() if len(queue) >= size[key[2]]}
        ready = {key for key, queue in held.items() if queue and queue[0][1] <= now}
        for pe in PES:
            used = set()
            senders = sorted(key for key in ready if key[0] == pe and key[2] != "in")
            for key in sorted(senders, key=left_at.__getitem__) if chip.round_robin else senders:
                wanted = {link: to for link, to in outputs(*key).items() if link not in sent[key]}
                free = [link for link in wanted if link not in used and wanted[link][0] not in full]
                if chip.multicast_together and len(free) < len(wanted):
                    continue
                for link in free:
                    held[wanted[link][0]].append((held[key][0][0], now + wanted[link][1]))
                    traffic[pe, link] += 1
                used.update(free)
                sent[key].update(free)
                if len(free) == len(wanted):
                    del held[key][0], sent[key]
                    left_at[key] = now
            for slot in sorted(range(len(work[pe])), key=lambda slot: (slot - turn[pe] - 1) % 9):
                start, colour, sends, length = work[pe][slot]
                key, place = (pe, colour, "out" if sends else "in"), slot * LONGEST + done[pe, slot]
                if (
                    now < start
                    or (pe, slot) in ends
                    or (key in full if sends else key not in ready)
                ):
                    continue
                if sends:
                    held[key].append((memory[pe][place], now + chip.ramp_cycles))
                else:
                    memory[pe][place] = held[key].pop(0)[0]
                turn[pe] = slot
                done[pe, slot] += 1
                if done[pe, slot] == length:
                    ends[pe, slot] = now + 1
                break
    return ends, list(memory.values()), [[traffic[pe, link] for link in LINKS] for pe in PES]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"hop_cycles": 2},
        {"router_words": 1, "ramp_cycles": 1, "ramp_holds_wavelets": False},
        {"router_words": 5, "ramp_cycles": 4, "round_robin": False},
        {"multicast_together": False},
    ],
    ids=str,
)
def test_random_traffic_takes_the_same_cycles(changes):
    plain = {"operation_cycles": 0, "task_cycles": 1, "microthreads_share_core": False}
    chip = settings_for("wse2", {**plain, **changes})
    for seed in range(25):
        traffic = random_traffic(random.Random(seed))
        assert emulated(*traffic, chip) == naive(*traffic, chip), seed
