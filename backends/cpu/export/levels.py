"""A sparse format as the C interface has it: one level for each mode."""

from tcompiler.backends.cpu.export import interface
from tcompiler.storage.formats import Format, Level

# A level's mode, kind and block.
Described = tuple[int, int, int]


def described(format: Format) -> list[Described]:
    levels = []
    if format.tiling:
        levels.append((format.tiling.mode, interface.TILES, 1 << format.tiling.shift))
    for depth, level in enumerate(format.levels):
        first, *others = level.modes
        kind = interface.DENSE if level.dense else interface.COMPRESSED
        levels.append((first, kind, format.blocks[depth] if format.blocks else 1))
        levels += [(mode, interface.SINGLETON, 1) for mode in others]
    within = format.order[:: -1 if format.crosswise else 1] if format.blocks else ()
    return levels + [(mode, interface.WITHIN_BLOCK, format.block_sizes[mode]) for mode in within]


def position(format: Format, depth: int, column: int = 0) -> int:
    """Which of the described levels has one mode of a format's level."""
    return bool(format.tiling) + sum(len(level.modes) for level in format.levels[:depth]) + column


def format_of(levels: list[Described]) -> Format:
    """The inverse of `described`, for a result, which has no tiles."""
    found: list[Level] = []
    within = [mode for mode, kind, _ in levels if kind == interface.WITHIN_BLOCK]
    for mode, kind, _ in levels[: len(levels) - len(within)]:
        if kind == interface.SINGLETON:
            found[-1] = Level((*found[-1].modes, mode))
        else:
            found.append(Level((mode,), dense=kind == interface.DENSE))
    blocks = tuple(block for _, _, block in levels[: len(within)])
    return Format(tuple(found), None, blocks, bool(within) and within[0] != levels[0][0])
