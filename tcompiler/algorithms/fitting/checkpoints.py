"""A run's state in a file, from which the same call goes on."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.digests import digest
from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.fitting.values import gathered, plain
from tcompiler.io import npz
from tcompiler.io.options import Options
from tcompiler.io.problems import Defect, PathName, file_name, naming
from tcompiler.io.reading import opened
from tcompiler.io.replacing import try_folder
from tcompiler.io.saved import CHECKPOINT, Saved
from tcompiler.io.sink import new_file
from tcompiler.native.memory import Array

_ARRAY, _DIGEST = "$array", "$sha256"
_REMEDY = "remove it or choose another path"


class Snapshot(NamedTuple):
    """A run after some steps."""

    state: State
    history: list[Record]


class Checkpoint:
    """The file of one call. It is checked at once, and whatever else lies there is refused.

    All ranks make the same calls, and only the first touches the file.
    """

    def __init__(self, path: PathName, name: str, data: Data, options: Mapping[str, Any]) -> None:
        self.path, self._team = file_name(path), (team := Team(data.target))
        if team.is_first:
            try_folder(self.path)
        self._call = {
            "function": name,
            "data": [digest(data.tensor, team), data.scale],
            "mask": None if data.mask is None else digest(data.mask, team),
            "options": plain(options, lambda array: {_DIGEST: digest(gathered(array), team)}),
        }

    def load(self) -> Snapshot | None:
        return self._team.agreed(self._read() if self._team.is_first else None)

    def _read(self) -> Snapshot | None:
        # An empty file is how a temporary name is reserved, and holds nothing to lose.
        if not os.path.exists(self.path) or not os.path.getsize(self.path):
            return None
        with opened(self.path, False) as source:
            saved = npz.read(source, Options()) if source.head.startswith(b"PK") else None
            if not isinstance(saved, Saved) or saved.kind != CHECKPOINT:
                raise Defect(f"this file is not a checkpoint; {_REMEDY}")
            try:
                self._check_same_call(saved.facts)
                # Drivers trust their state, and the archive's own checksums pass an edited one.
                checksum = _checksum(saved.facts, saved.arrays)
                if saved.facts.get("checksum", checksum) != checksum:
                    raise Defect(f"the checkpoint is damaged or was edited; {_REMEDY}")
                state, history = (
                    _with_arrays(saved.facts["state"], saved.arrays),
                    saved.facts["history"],
                )
                return Snapshot(dict(state), [dict(record) for record in history])
            except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
                raise Defect(f"the checkpoint is damaged; {_REMEDY}") from None

    def save(self, snapshot: Snapshot) -> None:
        arrays: dict[str, Array] = {}

        def set_aside(array: Any) -> dict[str, str]:
            whole = gathered(array)
            arrays[name := f"state_{len(arrays)}"] = whole if self._team.is_first else np.empty(0)
            return {_ARRAY: name}

        state = plain(snapshot.state, set_aside)
        if not self._team.is_first:
            return
        facts = self._call | {"state": state, "history": plain(snapshot.history)}
        facts["checksum"] = _checksum(facts, arrays)
        with naming(self.path, "write"), new_file(self.path) as sink:
            npz.write_saved(sink, Saved(CHECKPOINT, facts, arrays))

    def _check_same_call(self, facts: dict[str, Any]) -> None:
        call, theirs, ours = self._call, facts["options"], self._call["options"]
        # As text, in which NaN equals itself.
        changed = [n for n in ours | theirs if json.dumps(ours.get(n)) != json.dumps(theirs.get(n))]
        if facts["function"] != call["function"]:
            other = f"{facts['function']}, not of {call['function']}"
        elif facts["mask"] != call["mask"]:
            other = "a run with another mask"
        elif facts["data"] != call["data"]:
            other = "other data"
        elif changed:
            was, now = theirs.get(name := changed[0]), ours.get(name)
            told = not any(_DIGEST in json.dumps(value) for value in (was, now))
            other = "a run with " + (f"{name}={was!r}, not {now!r}" if told else f"another {name}")
        else:
            return
        raise Defect(f"this is a checkpoint of {other}; {_REMEDY}")


def _checksum(facts: dict[str, Any], arrays: dict[str, Array]) -> int:
    kinds = [(name, array.dtype.name, array.shape) for name, array in arrays.items()]
    total = zlib.crc32(json.dumps([facts["state"], facts["history"], kinds]).encode())
    for array in arrays.values():
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def _with_arrays(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, list):
        return [_with_arrays(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY in value:
        return arrays[value[_ARRAY]]
    return {key: _with_arrays(item, arrays) for key, item in value.items()}
