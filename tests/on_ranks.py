"""What the ranks of the shared MPI job run for the tests of kernels."""

import random

import tcompiler as tc


def whole(result):
    return result.gather() if isinstance(result, tc.DistributedTensor) else result


def scattered(target, tensor, root=0):
    return target.scatter(tensor if target.rank == root else None, root)


def any_way(comm, source, operands, seed, options):
    """With some operands plain, the others scattered anyhow, and perhaps on a grid by chance."""
    rng = random.Random(seed)

    def parts(count):
        found = [1] * count
        for prime in {1: [], 2: [2], 3: [3], 4: [2, 2], 5: [5], 6: [2, 3]}[comm.size]:
            found[rng.randrange(count)] *= prime
        return found

    given, placed = {}, {}
    for name, value in operands.items():
        if id(value) not in placed:
            placed[id(value)] = value
            if getattr(value, "ndim", 0) and rng.random() < 0.7:
                target = tc.MPI(comm, grid=rng.choice([None, parts(value.ndim)]))
                placed[id(value)] = scattered(target, value, rng.randrange(comm.size))
        given[name] = placed[id(value)]
    grid = rng.choice([None, parts(rng.randint(1, 4))])
    kernel = tc.compile(source, target=tc.MPI(comm, grid=grid), **options)
    counts = []
    for _ in range(2):
        plan, profile = kernel.plan(given), kernel.profile(given)
        counts.append((plan.words, profile.words, plan.lower_bound, "estimates" in str(plan)))
    results = profile.result if isinstance(profile.result, tc.Results) else [profile.result]
    assert all(isinstance(r, tc.DistributedTensor) == (r.ndim > 0) for r in results)
    return [*map(whole, results)], counts
