"""Where a writer puts a file, and the printing of text bodies."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from tcompiler.io.compression import Compression, split_suffix
from tcompiler.io.pipeline import map_ahead
from tcompiler.io.printer import print_rows
from tcompiler.io.replacing import replacing
from tcompiler.native.memory import Array

_FIELDS_A_BLOCK = 1 << 17


class Sink(NamedTuple):
    """A new file, and what its name and the caller ask of it."""

    name: str
    file: BinaryIO
    suffix: str
    compression: Compression | None
    layout: str | None
    # The storage format to record, if it is not the tensor's own.
    format: str | None = None

    def packed(self, text: bytes) -> bytes:
        return self.compression.compress(text) if self.compression else text

    def write_rows(
        self,
        header: bytes,
        coordinates: Sequence[Array],
        values: Array,
        printer: Callable[[Sequence[Array], Array], bytes] | None = None,
    ) -> None:
        """A line for each of `values`, in C order.

        Each block is a compressed member of its own, so that threads make them side by side.
        """
        step = _FIELDS_A_BLOCK // (len(coordinates) + 1)

        def block(start: int) -> bytes:
            span = slice(start, start + step)
            part = values.reshape(-1)[span] if values.flags.c_contiguous else values.flat[span]
            rows = (printer or print_rows)([column[span] for column in coordinates], part)
            return self.packed(rows if start else header + rows)

        starts = iter(range(0, max(values.size, 1), step))
        with contextlib.closing(map_ahead(block, starts)) as blocks:
            self.file.writelines(blocks)

    def write_matrix(self, header: bytes, matrix: Array) -> None:
        """A line for each row."""
        step = max(_FIELDS_A_BLOCK // matrix.shape[1], 1)
        for start in range(0, len(matrix), step):
            rows = matrix[start : start + step].tolist()
            text = "".join(" ".join(map(repr, row)) + "\n" for row in rows).encode()
            self.file.write(self.packed(text if start else header + text))


@contextlib.contextmanager
def new_file(name: str, layout: str | None = None, format: str | None = None) -> Iterator[Sink]:
    """It takes the place of the file of that name once it is whole."""
    plain, compression = split_suffix(name)
    with replacing(name) as file:
        yield Sink(name, file, "." + plain.rpartition(".")[2], compression, layout, format)
