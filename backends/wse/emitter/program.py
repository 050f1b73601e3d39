"""The files of a program: `layout.csl`, `pe.csl`, the collectives, and the compiler's flags."""

import itertools
import re
from collections.abc import Iterator
from importlib import resources

from tcompiler.backends.wse.emitter.source import Printer, function_source, indented
from tcompiler.ir.expr import Access
from tcompiler.ir.printing import show
from tcompiler.loops.mesh import buffers_of, lower_layout
from tcompiler.loops.mesh_nest import RESULT, SCRATCH
from tcompiler.planner.mesh.chips import MOST_CHANNELS
from tcompiler.planner.mesh.layout import Kind
from tcompiler.planner.mesh.partition import X, Y
from tcompiler.planner.mesh.plan import MeshPlan, Step
from tcompiler.records import record


@record
class _Axis:
    """Its colours are the broadcast's, which is `color`, and the next three for sums."""

    bit: int
    name: str
    back: str
    forward: str
    color: int
    queues: tuple[int, int]


_AXES = (_Axis(X, "x", "WEST", "EAST", 0, (2, 2)), _Axis(Y, "y", "NORTH", "SOUTH", 4, (5, 4)))


@record
class _Network:
    """The routes that an axis needs. `group` is zero unless some sum takes two phases."""

    axis: _Axis
    broadcasts: bool
    chains: bool
    group: int


def stage_names(plan: MeshPlan) -> list[str]:
    """The function that the host launches for each step."""
    numbers = (n for n, stage in enumerate(plan.staged.stages, start=1) if stage in plan.steps)
    return [f"stage{number}" for number in numbers]


def copy_starts(step: Step, name: str) -> dict[int, str]:
    """The exported pointers, by the number of the piece at which a host copy can start."""
    pieces, buffers = step.layout.pieces, buffers_of(step.layout)
    kinds = [(piece.shared, piece.level) for piece in pieces]
    firsts = (n for n, kind in enumerate(kinds) if not n or kind != kinds[n - 1])
    return {n: f"{name}_from_{buffers[n].name}" for n in firsts} | {len(pieces): f"{name}_out"}


def compiler_flags(plan: MeshPlan) -> list[str]:
    width, height = plan.rectangle
    return [
        f"--arch={plan.wafer.arch}",
        f"--fabric-dims={width + 7},{height + 2}",
        "--fabric-offsets=4,1",
        "--memcpy",
        f"--channels={min(height, MOST_CHANNELS)}",
    ]


def program_files(plan: MeshPlan) -> dict[str, str]:
    networks = [network for axis in _AXES if (network := _network(plan, axis))]
    files = {"layout.csl": _layout(plan, networks), "pe.csl": _pe(plan, networks)}
    texts = {name: "\n".join(lines) + "\n" for name, lines in files.items()}
    if networks:
        texts["axis.csl"] = resources.files(__package__).joinpath("axis.csl").read_text("utf-8")
    return texts


def _network(plan: MeshPlan, axis: _Axis) -> _Network | None:
    steps = plan.steps.values()
    broadcasts = any(axes & axis.bit for step in steps for axes in step.layout.regions)
    groups = [step.reductions[axis.bit].group for step in steps if axis.bit in step.reductions]
    if not (broadcasts or groups):
        return None
    return _Network(axis, broadcasts, bool(groups), max(groups, default=0))


def _named_steps(plan: MeshPlan) -> Iterator[tuple[str, Step]]:
    return zip(stage_names(plan), plan.steps.values(), strict=True)


def _layout(plan: MeshPlan, networks: list[_Network]) -> Iterator[str]:
    yield "// The rectangle of PEs, and the routes between them."
    yield f"const width: u16 = {plan.rectangle[0]};"
    yield f"const height: u16 = {plan.rectangle[1]};"
    yield 'const memcpy = @import_module("<memcpy/get_params>",'
    yield "  .{ .width = width, .height = height });"
    yield from ("", "layout {", "  @set_rectangle(width, height);")
    yield from ("  for (@range(u16, width)) |x| {", "    for (@range(u16, height)) |y| {")
    tile = ['@set_tile_code(x, y, "pe.csl", .{', "  .memcpy_params = memcpy.get_params(x),"]
    tile += [*(line for network in networks for line in indented(_colors(network))), "});"]
    routes = [line for network in networks for line in _routes(network)]
    yield from (f"      {line}" for line in tile + routes)
    yield from ("    }", "  }")
    for name, step in _named_steps(plan):
        yield from (
            f'  @export_name("{p}", [*]f32, true);' for p in copy_starts(step, name).values()
        )
        yield f'  @export_name("{name}", fn() void);'
    yield "}"


def _sum_colors(network: _Network) -> dict[str, str]:
    """Those of a PE. Each group turns the three by one, so that a leader's reaches the next."""
    first, at = network.axis.color + 1, network.axis.name
    if group := network.group:
        turns = [f"{at} / {group} + 1 + ({at} % {group}{more}) % 2" for more in ("", " + 1")]
        colors = [f"{first} + ({turn}) % 3" for turn in (*turns, f"{at} / {group}")]
    elif network.chains:
        colors = [f"{first} + {at} % 2", f"{first} + ({at} + 1) % 2", f"{first + 2}"]
    else:
        colors = [f"{first + n}" for n in range(3)]
    return dict(zip(("chain_in", "chain_out", "leader_in"), colors, strict=True))


def _colors(network: _Network) -> list[str]:
    """The parameters of `axis.csl`."""
    axis = network.axis
    colors = {"broadcast_color": axis.color, **_sum_colors(network)}
    fields = [f".{name} = @get_color({color})," for name, color in colors.items()]
    fields.append(".first_input = {}, .first_output = {},".format(*axis.queues))
    return [f".{axis.name}_params = .{{", *indented(fields), "},"]


def _routes(network: _Network) -> Iterator[str]:
    axis, at = network.axis, network.axis.name
    back, forward, length = axis.back, axis.forward, "width" if axis.bit == X else "height"

    def route(condition: str, color: object, source: str, sinks: str) -> Iterator[str]:
        yield f"if ({condition}) {{"
        yield f"  @set_color_config(x, y, @get_color({color}),"
        yield f"    .{{ .routes = .{{ .rx = .{{{source}}}, .tx = .{{{sinks}}} }} }});"
        yield "}"

    if network.broadcasts:
        yield f"// Broadcasts along {at}."
        yield from route(f"{at} == 0", axis.color, "RAMP", forward)
        yield from route(f"{at} > 0 and {at} + 1 < {length}", axis.color, back, f"RAMP, {forward}")
        yield from route(f"{at} + 1 == {length}", axis.color, back, "RAMP")
    colors, more = _sum_colors(network), f"{at} + 1 < {length}"
    if network.chains:
        yield f"// Sums along {at}, from each PE to its neighbour."
        yield from route(more, colors["chain_in"], forward, "RAMP")
        yield from route(f"{at} > 0", colors["chain_out"], "RAMP", back)
    if group := network.group:
        yield f"// But the first PE of each {group} sends to that of the group before."
        yield from route(f"{at} % {group} == 0 and {more}", colors["leader_in"], forward, "RAMP")
        yield from route(f"{at} % {group} != 0 and {more}", colors["leader_in"], forward, back)


def _pe(plan: MeshPlan, networks: list[_Network]) -> Iterator[str]:
    functions, stages = dict[str, str](), list[str]()
    for name, step in _named_steps(plan):
        stages += ["", *_stage(plan, step, name, functions)]
    written = [line for item in functions.items() for line in ("", *function_source(*item))]
    yield "// The program of every PE. The host launches a stage once for each of its rounds."
    yield "param memcpy_params;"
    yield from (f"param {network.axis.name}_params;" for network in networks)
    yield from ("", 'const sys = @import_module("<memcpy/memcpy>", memcpy_params);')
    for library, member in (("layout", "layout_lib"), ("math", "math")):
        if any(f"{member}." in line for line in itertools.chain(written, stages)):
            yield f'const {member} = @import_module("<{library}>");'
    for at in (network.axis.name for network in networks):
        yield f'const along_{at} = @import_module("axis.csl", {at}_params);'
    yield from (
        "",
        "// Arrays that change together lie together, so that one host copy brings them.",
    )
    yield f"var memory = @zeros([{plan.words}]f32);"
    yield from (*written, *stages, "", "comptime {")
    for name, step in _named_steps(plan):
        yield from (f"  @export_symbol({pointer});" for pointer in copy_starts(step, name).values())
        yield f"  @export_symbol({name});"
    yield "}"


def _stage(plan: MeshPlan, step: Step, name: str, functions: dict[str, str]) -> Iterator[str]:
    layout, offsets = step.layout, step.offsets
    buffers = buffers_of(layout)
    prefix = f"s{name.removeprefix('stage')}_" * (len(plan.steps) > 1)
    printer = Printer(prefix, dict(zip((*buffers, RESULT, SCRATCH), offsets, strict=True)))
    spread = list(_broadcasts(plan, step, printer))
    work = printer.body(lower_layout(layout).body) + list(_sums(step, printer))
    if inside := _inside(plan, step, X | Y):
        work = [f"if ({inside}) {{", *indented(work), "}"]
    functions |= printer.functions

    yield _comment(str(layout.grid.stage))
    for piece, buffer in zip((*layout.pieces, layout.result), (*buffers, RESULT), strict=True):
        what = piece.kind.value
        if piece.kind is Kind.VALUES and isinstance(piece.of, Access):
            what = show(piece.of)
        shape = " x ".join(map(str, piece.shape)) or "1"
        yield _comment(f"  {buffer.name}: {what} ({shape})")
    yield from (f"const {key} = {value};" for key, value in printer.declarations.items())
    for number, pointer in copy_starts(step, name).items():
        yield f"var {pointer}: [*]f32 = @ptrcast([*]f32, &memory[{offsets[number]}]);"
    yield from ("", f"fn {name}() void {{")
    pointers = (f"const {key} = {value};" for key, value in printer.pointers.items())
    body = [*pointers, *spread, *work, "sys.unblock_cmd_stream();"]
    for at in "xy":
        if any(re.search(rf"\b{at}\b", line) for line in body):
            yield f"  const {at} = layout_lib.get_{at}_coord();"
    yield from indented(body)
    yield "}"


def _broadcasts(plan: MeshPlan, step: Step, printer: Printer) -> Iterator[str]:
    """Down the columns first, as only the first of them has what goes along both axes."""
    layout = step.layout
    for axis in reversed(_AXES):
        for axes, pieces in layout.regions.items():
            if axes & axis.bit:
                words = sum(piece.words for piece in pieces)
                first = step.offsets[layout.pieces.index(pieces[0])]
                name = "shared_" + "".join(a.name for a in _AXES if axes & a.bit)
                region = printer.descriptor(name, first, words)
                call = f"along_{axis.name}.broadcast({region}, {words}, {axis.name});"
                only = (
                    "x == 0"
                    if axes & X and axis.bit == Y
                    else _inside(plan, step, X + Y - axis.bit)
                )
                yield f"if ({only}) {{ {call} }}" if only else call


def _sums(step: Step, printer: Printer) -> Iterator[str]:
    words = step.layout.result.words
    for axis, pes in zip(_AXES, step.layout.grid.size, strict=True):
        if pattern := step.reductions.get(axis.bit):
            result = printer.descriptor(f"{RESULT.name}_{words}", printer.offsets[RESULT], words)
            args = f"{result}, {words}, {axis.name}, {pes}"
            how = (
                f"add_in_groups({args}, {pattern.group})"
                if pattern.group
                else f"add_in_chain({args})"
            )
            call = f"along_{axis.name}.{how};"
            yield f"if (x == 0) {{ {call} }}" if axis.bit == Y and X in step.reductions else call


def _inside(plan: MeshPlan, step: Step, axes: int) -> str:
    """The test that a PE is among the stage's along these axes; empty if all are."""
    along = zip(_AXES, step.layout.grid.size, plan.rectangle, strict=True)
    return " and ".join(
        f"{a.name} < {pes}" for a, pes, most in along if axes & a.bit and pes < most
    )


def _comment(text: str) -> str:
    """A user's names stand only in comments, and in ASCII."""
    return "// " + text.encode("ascii", "backslashreplace").decode()
