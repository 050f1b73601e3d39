"""One rank's part of a stage, as a request to the planner of the CPU."""

from tcompiler.planner.axes import dense_strides
from tcompiler.planner.program import Request
from tcompiler.planner.ranks.stages import Read, Stage
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace
from tcompiler.storage.statistics import Statistics, count_cells


def block_shape(read: Read, rank: int) -> tuple[int, ...]:
    return read.held.tensor.shape if read.held.tensor.packed else read.blocks.shape(rank)


def is_idle(stage: Stage, rank: int) -> bool:
    return not stage.grid.sizes[rank]


def local_request(request: Request, stage: Stage, rank: int) -> Request:
    step, result = stage.step, stage.result.held.tensor
    extents = {**step.extents, **dict(zip(stage.indices, stage.grid.shape(rank), strict=True))}
    step = replace(step, extents=extents, shape=block_shape(stage.result, rank))
    if initial := step.initial:
        modes = dict(zip(map(str, initial.target.subscripts), step.shape, strict=True))
        step = replace(step, initial=replace(initial, shape=step.shape, extents=modes))
    return Request(
        request.program,
        (step.target.name,),
        stage.formats,
        request.memory_limit,
        frozenset([step.target.name] * bool(result.packed)),
        lifetime=request.lifetime,
        typed=(*stage.scalars, step),
        masked=result.mask is not None,
        symmetry=stage.symmetry,
    )


def typical_block(read: Read, rank: int) -> Tensor:
    """A rank's block as far as it is known ahead. A sparse one has its share of the entries."""
    tensor, shape = read.held.tensor, block_shape(read, rank)
    if tensor.statistics:
        share = count_cells(shape) / max(count_cells(tensor.shape), 1)
        entries = tensor.statistics.entries * (
            share if read.blocks.copies > 1 else 1 / read.blocks.ranks
        )
        return replace(
            tensor,
            shape=shape,
            statistics=Statistics(shape, min(entries, count_cells(shape))),
            copies=(),
        )
    strides = dense_strides(shape, tensor.packed)
    return Tensor(
        shape,
        tensor.dtype,
        strides,
        False,
        tensor.mask,
        symmetry=tensor.packed,
        packed=tensor.packed,
    )
