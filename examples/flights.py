"""Find the route networks in a year of New York's flights, with a Poisson CP model.

The data are counts, and most are zero, so a Poisson loss suits them better than squares do.

Writes flights.png, and needs matplotlib: pip install ".[plot]".
"""

import json
from pathlib import Path

import numpy as np

import tcompiler as tc

DATA = Path(__file__).parent / "data"
labels = json.loads((DATA / "flights.labels.json").read_text())
labels["day"] = np.datetime64("2012-12-31") + np.array(labels.pop("day_of_year"))
X = tc.read(DATA / "flights.tns.gz", labels=labels)

model = tc.gcp(X, 8, loss="poisson", seed=0)
print(model)

# In a Poisson model, the sum of a component is the number of flights that it accounts for.
flights = model.weights * np.prod([factor.sum(axis=0) for factor in model.factors], axis=0)
for r in range(model.rank):
    carrier = model.labels["carrier"][model.factors[0][:, r].argmax()]
    places = model.labels["dest"][np.argsort(-model.factors[1][:, r])[:4]]
    print(f"component {r}: {flights[r]:6.0f} flights, most by {carrier}, to {', '.join(places)}")

expected = model.predict({"carrier": "DL", "dest": "ATL", "day": ["2013-07-10", "2013-07-13"]})
print(
    f"Delta to Atlanta: {expected[0]:.0f} on a Wednesday in July, {expected[1]:.0f} on a Saturday"
)
model.plot("flights.png")
