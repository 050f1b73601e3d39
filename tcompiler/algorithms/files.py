"""`read` and `write`, with what lies above `io`: models and distributed tensors."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from tcompiler.forking import no_fork
from tcompiler.io import reading, writing
from tcompiler.io.options import Options
from tcompiler.io.problems import PathName, file_name, naming
from tcompiler.io.saved import Saved
from tcompiler.lazy import class_if_imported
from tcompiler.storage.elements import checked_shape

P = ParamSpec("P")


def _with_models(read_file: Callable[P, Any]) -> Callable[P, Any]:
    @functools.wraps(read_file, assigned=("__doc__", "__qualname__"))
    def read(*arguments: P.args, **options: P.kwargs) -> Any:
        found = read_file(*arguments, **options)
        return _model(found, *arguments, **options) if isinstance(found, Saved) else found

    return read


def _model(saved: Saved, /, path: Any, format: Any = None, shape: Any = None, **_: Any) -> Any:
    # Models bring in the compiler, which reading a tensor does not need.
    with no_fork():
        from tcompiler.algorithms.models.loading import restored

    with naming(name := file_name(path), "read"):
        model = restored(saved)
        Options(shape=None if shape is None else checked_shape(shape)).confirm(model.shape)
        return model if format is None else reading.in_format(model.to_dense(), format, name)


read = _with_models(reading.read)


@functools.wraps(writing.write, assigned=("__doc__",))
def write(path: PathName, tensor: Any, *, layout: str | None = None) -> None:
    if not isinstance(
        tensor, class_if_imported("tcompiler.backends.mpi.tensor", "DistributedTensor")
    ):
        writing.write(path, tensor, layout=layout)
        return
    with no_fork():
        from tcompiler.kernel.ranks import writing as rank_writing

    rank_writing.write(path, tensor, layout)
