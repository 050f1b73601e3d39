"""Plan a dense MTTKRP for ever more ranks, beside the least that any grid could send.

At a high rank, the best grid cuts the rank index too. This only plans, and needs no MPI.
"""

import tcompiler as tc

X, factor = tc.Spec((256, 256, 256)), tc.Spec((256, 4096))

plans = {}
for ranks in (8, 64, 512, 4096, 32768):
    mttkrp = tc.compile("M[i,r] = X[i,j,k] * B[j,r] * C[k,r]", target=tc.MPI(processes=ranks))
    plan = plans[ranks] = mttkrp.plan(X=X, B=factor, C=factor)
    grid = ", ".join(f"{index} in {parts}" for index, parts in plan.grid.items())
    print(f"{ranks:6} ranks: {plan.words:9,} words, at least {plan.lower_bound:9,.0f}; {grid}")
