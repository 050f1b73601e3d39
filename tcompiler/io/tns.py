"""The `.tns` text format: choosing the layout to read, and the layout to write."""

from tcompiler.errors import InvalidType
from tcompiler.io.headers import DEFAULT_TYPE, Stamp, find_stamp, sizes_line
from tcompiler.io.options import Options, Tensor
from tcompiler.io.problems import warn
from tcompiler.io.saved import Saved
from tcompiler.io.sink import Sink
from tcompiler.io.source import Source
from tcompiler.io.text import reading_text
from tcompiler.io.tns_dense import KEYWORDS, read_dense
from tcompiler.io.tns_sparse import read_sparse
from tcompiler.storage.tensor import SparseTensor

# What other tools expect above the entries.
LAYOUTS = {
    "frostt": "",
    "b-csf": "{modes}\n{sizes}\n",
    "mlir": "# extended FROSTT format\n{modes} {entries}\n{sizes}\n",
    "toolbox": "sptensor indices-start-at-one\n{modes}\n{sizes}\n{entries}\n",
}


def read(source: Source, options: Options) -> Tensor | Saved:
    tensor: Tensor | Saved
    with reading_text(source, options.encoding) as text:
        stamp = find_stamp(text)
        if any(line.text.split()[0].lower() in KEYWORDS for line in text.peek()):
            tensor = read_dense(text, options, stamp.dtype if stamp else DEFAULT_TYPE)
        else:
            tensor = read_sparse(text, options, stamp)
    if stamp and text.ends_mid_line:
        warn(source.name, "the final line break is missing, so the last value may be cut off")
    return tensor


def shape_shows(tensor: SparseTensor) -> bool:
    """Whether the entries alone give the shape."""
    return tensor.nnz > 0 and tensor.shape == tuple(int(c.max()) + 1 for c in tensor.coords)


def write(sink: Sink, tensor: Tensor) -> None:
    """Write the layout asked for, or else the plainest one that loses nothing."""
    if sink.layout and tensor.dtype.kind == "c":
        raise InvalidType(f"layout {sink.layout!r} holds no complex values; leave out layout=")
    sizes = sizes_line(tensor.shape)
    if isinstance(tensor, SparseTensor):
        coordinates, values = tensor.coords, tensor.values
        opening = LAYOUTS[sink.layout or "frostt"]
        header = opening.format(modes=tensor.ndim, sizes=sizes, entries=tensor.nnz).encode()
    elif sink.layout in (None, "toolbox"):
        coordinates, values = (), tensor.T
        header = f"tensor\n{tensor.ndim}\n{sizes}\n".encode()
    else:
        raise InvalidType(f"layout {sink.layout!r} holds only sparse tensors; use 'toolbox'")
    loses_shape = isinstance(tensor, SparseTensor) and not header and not shape_shows(tensor)
    if sink.layout is None and (tensor.dtype != DEFAULT_TYPE or loses_shape):
        header = Stamp(tensor.shape, tensor.dtype, values.size).line() + header
    elif loses_shape:
        warn(sink.name, f"this layout loses the empty slices at the end of shape {tensor.shape}")
    sink.write_rows(header, coordinates, values)


def write_ktensor(sink: Sink, model: Saved) -> None:
    """A CP model as Tensor Toolbox, pyttb and GenTen read it."""
    weights, factors = model.arrays["weights"], model.factors
    sizes = sizes_line(tuple(map(len, factors)))
    sink.write_matrix(f"ktensor\n{len(factors)}\n{sizes}\n{len(weights)}\n".encode(), weights[None])
    for factor in factors:
        sink.write_matrix(f"matrix\n2\n{sizes_line(factor.shape)}\n".encode(), factor)
