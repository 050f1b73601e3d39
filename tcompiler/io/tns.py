"""The `.tns` text format: choosing the layout to read, and the layout to write."""

import contextlib
import zlib
from collections.abc import Callable
from typing import BinaryIO

from tcompiler.io.options import Options, Tensor
from tcompiler.io.pipeline import map_ahead
from tcompiler.io.printer import print_rows
from tcompiler.io.problems import Defect, warn
from tcompiler.io.source import GZIP_WINDOW, Source
from tcompiler.io.text import Text
from tcompiler.io.tns_dense import KEYWORDS, read_dense
from tcompiler.io.tns_header import DEFAULT_TYPE, Stamp, find_stamp
from tcompiler.io.tns_sparse import read_sparse
from tcompiler.storage.tensor import SparseTensor

_FIELDS_A_BLOCK = 1 << 17
# Higher levels take several times as long on digits, for about a tenth off the size.
_GZIP_LEVEL = 2


def read(source: Source, options: Options) -> Tensor:
    text = Text(source)
    tensor: Tensor
    try:
        stamp = find_stamp(text)
        if any(line.text.split()[0].lower() in KEYWORDS for line in text.peek()):
            tensor = read_dense(text, options, stamp.dtype if stamp else DEFAULT_TYPE)
        else:
            tensor = read_sparse(text, options, stamp)
    except Defect as defect:
        source.check_for_damage()
        raise Defect(str(defect), defect.line or max(text.lines_passed, 1)) from None
    if stamp and text.ends_mid_line:
        warn(source.name, "the final line break is missing, so the last value may be cut off")
    return tensor


def write(file: BinaryIO, tensor: Tensor, encode: Callable[[bytes], bytes] = bytes) -> None:
    """Write the plainest layout that loses nothing, passing each block through `encode`."""
    if isinstance(tensor, SparseTensor):
        coordinates, count, header = tensor.coords, tensor.nnz, b""
        values = tensor.values
        shape_shows = count > 0 and tensor.shape == tuple(int(c.max()) + 1 for c in coordinates)
    else:
        coordinates, count, shape_shows = (), tensor.size, True
        values = tensor.T
        header = f"tensor\n{tensor.ndim}\n{' '.join(map(str, tensor.shape))}\n".encode()
    if tensor.dtype != DEFAULT_TYPE or not shape_shows:
        header = Stamp(tensor.shape, tensor.dtype, count).line() + header
    step = _FIELDS_A_BLOCK // (len(coordinates) + 1)

    def block(start: int) -> bytes:
        span = slice(start, start + step)
        part = values.reshape(-1)[span] if values.flags.c_contiguous else values.flat[span]
        rows = print_rows([column[span] for column in coordinates], part)
        return encode(rows if start else header + rows)

    with contextlib.closing(map_ahead(block, iter(range(0, max(count, 1), step)))) as blocks:
        file.writelines(blocks)


def write_gzipped(file: BinaryIO, tensor: Tensor) -> None:
    """Each block is a gzip member of its own, so that threads compress them side by side."""
    write(file, tensor, lambda block: zlib.compress(block, _GZIP_LEVEL, GZIP_WINDOW))
