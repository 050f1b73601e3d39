"""The C header of an exported kernel."""

import json
import re
import zlib
from pathlib import Path

from tcompiler.backends.cpu.export.signature import NUMBER, SPARSE, Argument, Signature

_OWN = """
#if defined(TCOMPILER_KERNEL_{name}) && TCOMPILER_KERNEL_{name} != {mark:#x}
#error "two kernels are named {name}; export each with a name of its own"
#endif
#ifndef TCOMPILER_KERNEL_{name}
#define TCOMPILER_KERNEL_{name} {mark:#x}
#ifdef __cplusplus
extern "C" {{
#endif

/* The places of the operands. */
enum {{
{operands}
}};

/* The places of the results. */
enum {{
{results}
}};

/* Check the operands, and compute the results. Any number of threads may call it at once.
 * The caller describes each dense result, and provides its values. A sparse one is filled in, and
 * is to be released. After an error, dense results are undefined and sparse ones empty.
 * `options` and `report` may be null, here and below. */
int {name}_run(const tc_tensor *operands, tc_tensor *results,
    const tc_options *options, tc_report *report);

/* Put in the report the bytes of workspace for operands of these shapes and counts, with these
 * options. No values are read. What only the entries of sparse tensors decide is allocated. */
int {name}_workspace(const tc_tensor *operands, const tc_options *options, tc_report *report);

/* Check a sparse operand once, and attach the sorted copies that each run would make.
 * Its arrays must then stay as they are, values too, until it is released. */
int {name}_prepare(int64_t place, tc_tensor *operand,
    const tc_options *options, tc_report *report);

/* Free a sparse result, or what was attached to an operand. */
void {name}_release(tc_tensor *tensor);

/* The name of a feature that the kernel needs and this processor lacks, or null. */
const char *{name}_unsupported(void);

#ifdef __cplusplus
}}
#endif
#endif
"""


def _comment(text: str) -> str:
    """One line of a user's text, which cannot end a comment, open another or join two lines."""
    shown = "".join(c if c.isprintable() and c != "\\" else " " for c in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", shown).rstrip()


def _places(name: str, role: str, arguments: tuple[Argument, ...]) -> str:
    lines = []
    for place, argument in enumerate(arguments):
        told = f"{argument.written}: {argument.kind}, TC_{argument.dtype.name.upper()}"
        if argument.kind != NUMBER:
            told += f", shape ({', '.join(map(str, argument.shape))})"
        if argument.kind == SPARSE and argument.format:
            told += f", planned as {argument.format}"
        constant = f"{name}_{role}_{argument.name if argument.name.isascii() else place}"
        lines.append(f"    {constant}, /* {_comment(told)} */")
    return "\n".join([*lines, f"    {name}_{role}s"])


def header(name: str, signature: Signature, gemms: list[str]) -> bytes:
    told = [f"{name}, exported by tcompiler. Link it with -lm -pthread.", ""]
    told += [f"    {line}" for line in signature.program.strip().splitlines()]
    told += [""] * bool(signature.extents or gemms)
    told += [f"The extent {n} may be from {a} to {b}." for n, (a, b) in signature.extents.items()]
    told += [f"It calls {' and '.join(gemms)}, if the options have that."] * bool(gemms)
    own = _OWN.format(
        name=name,
        mark=zlib.crc32(json.dumps(signature.as_data()).encode()),
        operands=_places(name, "operand", signature.operands),
        results=_places(name, "result", signature.results),
    )
    opening = "\n".join(["/*", *(f" * {_comment(line)}".rstrip() for line in told), " */", "", ""])
    return (opening + Path(__file__).with_name("interface.h").read_text("utf-8") + own).encode()
