"""Sum a random vector from each PE into the first, and check the sum."""

import argparse
import json
from pathlib import Path

import numpy as np
from cerebras.sdk.runtime.sdkruntimepybind import MemcpyDataType, MemcpyOrder, SdkRuntime

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", help="the folder that the compiler wrote")
name = parser.parse_args().name
params = json.loads(Path(name, "out.json").read_text())["params"]
how = {
    "streaming": False,
    "data_type": MemcpyDataType.MEMCPY_32BIT,
    "order": MemcpyOrder.ROW_MAJOR,
    "nonblock": False,
}

P, B = int(params["P"]), int(params["B"])
vectors = np.random.default_rng(0).random((P, B), np.float32)
total = np.zeros(B, np.float32)

runtime = SdkRuntime(name)
runtime.load()
runtime.run()
runtime.memcpy_h2d(runtime.get_id("v"), vectors.ravel(), 0, 0, P, 1, B, **how)
runtime.launch("reduce", nonblock=False)
runtime.memcpy_d2h(total, runtime.get_id("v"), 0, 0, 1, 1, B, **how)
runtime.stop()

np.testing.assert_allclose(total, vectors.sum(axis=0, dtype=float), rtol=1e-5)
print(f"The sum of {P} vectors of {B} agrees with NumPy's.")
