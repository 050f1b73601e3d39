"""Reading a table of events. Threads split blocks of it, and one numbers the labels in order."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tcompiler.errors import counted
from tcompiler.io import fields
from tcompiler.io.compression import split_suffix
from tcompiler.io.entries import report_duplicates
from tcompiler.io.events import cells
from tcompiler.io.events.amounts import parse_amounts
from tcompiler.io.events.cells import Cells, Splitter
from tcompiler.io.events.heading import Heading, place_of, take_heading
from tcompiler.io.events.labels import Labels, given_labels, missing_cell, sorted_labels
from tcompiler.io.events.vocabulary import Vocabulary, Words
from tcompiler.io.options import TABLE_OPTIONS, Options
from tcompiler.io.pipeline import map_ahead
from tcompiler.io.problems import Defect, listed, quoted, warn
from tcompiler.io.source import Source
from tcompiler.io.team import ReadingTeam
from tcompiler.io.text import MAX_LINE_BYTES, Text, readable_head, reading_text
from tcompiler.native.memory import Array, require
from tcompiler.storage.convert import check_count
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.tensor import SparseTensor, sparse

SUFFIXES = (".csv", ".tsv")

_KEYWORD = re.compile(rb"(?i)(?:sp|k)?tensor(?: indices\S*)?|(?:fac)?matrix")
# Quoted labels beside a bare value are text, whatever they spell.
_QUOTED_LABELS = re.compile(rb'(?m)\A[^\n]*\n"[^\n]*"[,;\t][^"\n,;\t]+$')
_BLOCKS_BETWEEN_CHECKS = 256
_OPEN_QUOTE = "a quote in this row is not closed; close it, or check that the file is whole"


class Block(NamedTuple):
    """The events of a block. Lines count from 1 in it; `rest` is a row that goes on in the next."""

    columns: list[Cells]
    values: Array | None
    lines: Array
    dropped: int
    line_count: int
    rest: bytes


def is_table(source: Source, options: Options) -> bool:
    """Whether a text file holds labels, as opposed to the coordinates of a `.tns` file."""
    if options.given(TABLE_OPTIONS):
        return True
    name, head = split_suffix(source.name)[0], readable_head(source, options.encoding)
    if name.endswith(".tns"):
        return False
    stripped = (line.strip() for line in head.splitlines())
    lines = [line for line in stripped if line and not fields.is_comment(line)][:2]
    if not lines or _KEYWORD.fullmatch(lines[0]) or not _has_text(lines[0]):
        return False
    if _has_text(lines[-1]) or _QUOTED_LABELS.match(head):
        return name.endswith(SUFFIXES) or bool(
            re.search(rb"[,;\t|]", lines[0]) and b"\0" not in head
        )
    names = fields.split(lines[0])
    lists_entries = all(names) and re.fullmatch(fields.VALUE_NAME, names[-1], re.I)
    return name.endswith(SUFFIXES) and not (lists_entries or options.given(("shape", "index_base")))


def _has_text(line: bytes) -> bool:
    return not all(fields.is_number(word) for word in re.findall(rb'[^\s,;"]+', line))


def read(source: Source, options: Options) -> SparseTensor:
    with reading_text(source, options.encoding) as text:
        heading = take_heading(text, options)
        events = _Events(heading, options, source.name, source.team)
        for block in parsed_blocks(text, _Parser(heading, options)):
            events.add(block)
    tensor = events.finish()
    labels = tensor.labels or {}
    if not options.given(("columns", "labels")):
        numeric = all(array.dtype.kind in "if" for array in labels.values())
        says_so = options.value or _QUOTED_LABELS.match(readable_head(source, options.encoding))
        if numeric and not says_so:
            if heading.value is None:
                raise Defect(
                    "every column holds numbers. If they are labels, pass columns= (--columns), "
                    "and value= (--value) to sum a column; if they are coordinates, name the "
                    "column of values 'value', or pass index_base= (--index-base)"
                )
            report_duplicates(source.name, source.team.total(events.rows - tensor.nnz))
            return _at_coordinates(tensor, options, source.name)
        if not says_so:
            summed = heading.value is not None and quoted(heading.names[heading.value])
            use = f"{summed} is summed" if summed else "rows are counted"
            advice = "to choose, pass columns= (--columns) and value= (--value)"
            warn(source.name, f"the modes are {listed(labels)}, and {use}; {advice}")
    if options.shape not in (None, tensor.shape):
        raise Defect(f"the labels give shape {tensor.shape}, not {options.shape}; pass labels=")
    return tensor


def _at_coordinates(tensor: SparseTensor, options: Options, file: str) -> SparseTensor:
    """Entries that were saved as a spreadsheet saves them: the labels are their coordinates."""
    given = 1 if options.index_base is None else options.index_base
    bases = given if isinstance(given, tuple) else (given,) * tensor.ndim
    if len(bases) != tensor.ndim:
        raise Defect(
            f"index_base has {counted(len(bases), 'item')}, "
            f"and the file has {counted(tensor.ndim, 'mode')}"
        )
    advice = "if it holds labels, pass columns= (--columns)"
    columns, extents = [], []
    for (name, labels), places, base in zip(
        (tensor.labels or {}).items(), tensor.coords, bases, strict=True
    ):
        if labels.dtype.kind != "i" or labels[0] < base:
            raise Defect(
                f"the coordinates in column {quoted(name)} are not whole numbers from {base} up; "
                f"if they count from 0, pass index_base=0 (--index-base 0), or {advice}"
            )
        columns.append(labels[places] - base)
        extents.append(int(labels[-1]) - base + 1)
    warn(file, f"the table is read as coordinates; {advice}")
    return sparse(columns, tensor.values, extents if options.shape is None else options.shape)


class _Parser:
    def __init__(self, heading: Heading, options: Options) -> None:
        self._heading, self._options = heading, options
        self._chosen = heading.modes + ([] if heading.value is None else [heading.value])
        self._split = Splitter(heading.separator, len(heading.names), heading.widest, self._chosen)

    def __call__(self, block: bytes) -> Block:
        split, heading = self._split(block), self._heading
        columns, lines, values = split.columns, split.lines + 1, None
        absent = [column.starts == column.ends for column in columns]
        if heading.value is not None:
            name, decimal = heading.names[heading.value], self._options.decimal or "."
            values, absent[-1] = parse_amounts(columns.pop(), lines, name, decimal)
        incomplete = np.logical_or.reduce(absent)
        if dropped := int(np.count_nonzero(incomplete)):
            if self._options.missing != "drop":
                row = int(incomplete.argmax())
                place = next(p for p, flags in zip(self._chosen, absent, strict=True) if flags[row])
                raise missing_cell(heading.names[place], int(lines[row]))
            columns, lines = [column.select(~incomplete) for column in columns], lines[~incomplete]
            values = None if values is None else values[~incomplete]
        rest = block[split.stop_byte :]
        check_split(split, rest, len(heading.names), heading.separator)
        return Block(columns, values, lines, dropped, split.stop_line, rest)


def check_split(split: cells.Split, rest: bytes, expected: int, separator: str) -> None:
    """Refuse the row that begins `rest`, if it is why the splitting stopped."""
    line = quoted(rest.partition(b"\n")[0])
    if split.status == cells.BAD_QUOTE:
        cause = f"text follows a closing quote in {line}; double each quote inside a cell"
        raise Defect(cause, split.stop_line + 1)
    if split.status == cells.RAGGED:
        remedy = "check the row; the file may be cut off"
        if split.width > expected:
            remedy = f"quote a cell that holds {separator!r}, or name every column"
        cause = f"expected {counted(expected, 'cell')} and found {split.width} in {line}; {remedy}"
        raise Defect(cause, split.stop_line + 1)


def parsed_blocks(text: Text, parse: Callable[[bytes], Block]) -> Iterator[Block]:
    """This member's blocks in order, with the file's own line numbers."""

    def attempt(block: bytes) -> tuple[bytes, Block | Defect]:
        try:
            return block, parse(block)
        except Defect as defect:
            return block, defect

    def passed(parsed: Block | Defect) -> Block:
        if isinstance(parsed, Defect):
            raise Defect(str(parsed), text.lines_passed + (parsed.line or 1))
        parsed = parsed._replace(lines=parsed.lines + text.lines_passed)
        text.lines_passed += parsed.line_count
        if len(parsed.rest) > MAX_LINE_BYTES:
            raise Defect(_OPEN_QUOTE, text.lines_passed + 1)
        return parsed

    # A row that goes on past the end of a member's run is the next one's.
    rest = b""
    for block in text.go_to_share(quotes_join_lines=True):
        if rest or b'"' in block:
            rest = passed(attempt(rest + block)[1]).rest
        else:
            text.lines_passed += block.count(b"\n")
    with contextlib.closing(map_ahead(attempt, text.blocks())) as attempts:
        for block, parsed in attempts:
            # A thread takes its block to begin with a row, which is wrong inside a quoted cell.
            yield (own := passed(attempt(rest + block)[1] if rest else parsed))
            rest = own.rest
    if rest and text.source.team.is_last:
        raise Defect(_OPEN_QUOTE, text.lines_passed + 1)
    text.end_shares()


class _Events:
    """The rows so far, each as the numbers of its words."""

    def __init__(self, heading: Heading, options: Options, file: str, team: ReadingTeam) -> None:
        self._options, self._file, self._team = options, file, team
        self._names = [heading.names[place] for place in heading.modes]
        self._vocabularies = [Vocabulary() for _ in self._names]
        together = [place_of(name, self._names) for name in options.same_labels or ()]
        for mode in together:
            self._vocabularies[mode] = self._vocabularies[together[0]]
        self._given: dict[Vocabulary, Array] = {}
        for name, labels in (options.labels or {}).items():
            vocabulary = self._vocabularies[place_of(name, self._names)]
            if not np.array_equal(self._given.setdefault(vocabulary, labels), labels):
                raise Defect("the columns of same_labels are given different labels")
        self._numbers: list[list[Array]] = [[] for _ in self._names]
        self._values: list[Array] = []
        self.rows = self._dropped = self._last_line = 0

    def add(self, block: Block) -> None:
        self._dropped += block.dropped
        if not len(block.lines):
            return
        self.rows, self._last_line = self.rows + len(block.lines), int(block.lines[-1])
        check_count(self.rows)
        if len(self._numbers[0]) % _BLOCKS_BETWEEN_CHECKS == 0:
            require(self.rows * (4 * len(self._names) + 8), f"sorting {self.rows:,} rows")
        for mode, column in enumerate(block.columns):
            self._numbers[mode].append(self._vocabularies[mode].number(column, block.lines))
        if block.values is not None:
            self._values.append(block.values)

    def finish(self) -> SparseTensor:
        team = self._team
        self._last_line = max(team.everyones(self._last_line))
        if not self._last_line and not all(v in self._given for v in self._vocabularies):
            rows = "complete rows" if team.total(self._dropped) else "rows"
            raise Defect(f"the table has no {rows}, so its shape is unknown; pass labels=")
        found: dict[Vocabulary, Labels] = {}
        arrays, labels = [], {}
        for mode, (name, words) in enumerate(zip(self._names, self._vocabularies, strict=True)):
            if words not in found:
                everyones, own = words.merged(team)
                each = self._labels(everyones, name, self._given.get(words))
                found[words] = each._replace(places=each.places[own])
            labels[name] = found[words].labels
            places = found[words].places.astype(coordinate_type(len(labels[name])))
            arrays.append(_joined(self._numbers[mode], places))
        arrays.append(np.concatenate(self._values) if self._values else np.ones(self.rows))
        self._values.clear()
        if team.total(any((each.places < 0).any() for each in found.values())):
            self._drop_unknown(arrays, labels)
        if dropped := team.total(self._dropped):
            rows = counted(dropped, "row")
            warn(self._file, f"left out {rows} with a missing cell or an unknown label")
        return team.sparse(arrays, tuple(map(len, labels.values()))).with_labels(labels)

    def _drop_unknown(self, arrays: list[Array], labels: dict[str, Array]) -> None:
        """Leave out the rows with a coordinate of -1, and the labels that only they have."""
        known = np.logical_and.reduce([column >= 0 for column in arrays[:-1]])
        self._dropped += self.rows - int(np.count_nonzero(known))
        arrays[:] = [array[known] for array in arrays]
        for words in dict.fromkeys(v for v in self._vocabularies if v not in self._given):
            modes = [mode for mode, other in enumerate(self._vocabularies) if other is words]
            used = np.zeros(len(labels[self._names[modes[0]]]), bool)
            for mode in modes:
                used[arrays[mode]] = True
            used = functools.reduce(np.logical_or, self._team.everyones(used))
            for mode in modes:
                arrays[mode] = (np.cumsum(used, dtype=arrays[mode].dtype) - 1)[arrays[mode]]
                labels[self._names[mode]] = labels[self._names[mode]][used]

    def _labels(self, words: Words, name: str, given: Array | None) -> Labels:
        drop = self._options.missing == "drop"
        if given is not None:
            return given_labels(words, name, given, drop)
        found = sorted_labels(words, name, drop, self._file)
        if found.labels.dtype.kind == "U":
            last = str(found.labels[found.places[-1]])
            if words.lines[-1] == self._last_line and re.fullmatch(r"(?i)(grand )?totals?:?", last):
                warn(
                    self._file, f"line {self._last_line} looks like totals, yet counts as an event"
                )
            if not self._options.names and name in found.labels:
                advice = "if the table has no row of names, pass names= (--names)"
                warn(self._file, f"{quoted(name)} is both a column's name and its label; {advice}")
        return found


def _joined(parts: list[Array], places: Array) -> Array:
    """The coordinates of a column. `parts` is emptied on the way, to keep memory low."""
    column = np.empty(end := sum(map(len, parts)), places.dtype)
    while parts:
        part = parts.pop()
        np.take(places, part, out=column[end - len(part) : end], mode="clip")
        end -= len(part)
    return column
