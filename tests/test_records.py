"""Records behave as the standard library's dataclasses do."""

import dataclasses
import pickle

import pytest

from tcompiler.lazy import lazy
from tcompiler.records import record, replace


@record
class Point:
    x: int
    y: int = 2
    notes: list = dataclasses.field(default_factory=list, compare=False)

    @lazy
    def total(self):
        return self.x + self.y


@record
class Placed(Point):
    z: int = 3
    seen: set = dataclasses.field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self):
        if self.z < 0:
            raise ValueError(self.z)


def test_making_comparing_and_printing():
    assert Point(1) == Point(y=2, x=1, notes=["ignored"]) != Point(1, 3)
    assert len({Point(1), Point(1), Placed(1)}) == 2
    assert Point(1).notes is not Point(1).notes
    assert Placed(1).seen == set()
    assert Placed.__replace__.__module__ != "dataclasses"
    assert repr(pickle.loads(pickle.dumps(Placed(1)))) == "Placed(x=1, y=2, notes=[], z=3)"
    with pytest.raises(TypeError, match="'x'"):
        Point()
    with pytest.raises(dataclasses.FrozenInstanceError):
        Point(1).x = 2


@pytest.mark.parametrize("copy", [replace, dataclasses.replace])
def test_a_changed_copy_is_checked_and_remembers_nothing(copy):
    old = Placed(1)
    assert old.total == 3
    assert copy(old, y=5).total == 6
    with pytest.raises(ValueError, match="-1"):
        copy(old, z=-1)
    with pytest.raises(TypeError, match="'w'"):
        copy(old, w=0)
