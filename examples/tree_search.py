"""Explores 1,000 branches from one prepared sandbox, as a tree search or an RL rollout does.

python examples/tree_search.py
"""

import time

from pinfold import Sandbox

PREPARE = """
import math, random

random.seed(1)
cities = [(random.random(), random.random()) for _ in range(30)]
random.seed()  # each branch gets its own numbers from here on
distance = {(a, b): math.dist(a, b) for a in cities for b in cities}

def length(tour):
    return sum(distance[pair] for pair in zip(tour, tour[1:] + tour[:1]))

tour = list(cities)
"""
# It stands for a step that a model has sampled.
MOVE = """
i, j = sorted(random.sample(range(len(tour)), 2))
tour[i : j + 1] = reversed(tour[i : j + 1])
length(tour)
"""
DEPTH, WIDTH = 50, 20

best = Sandbox(backend="wasm")
shortest = first = best.run(PREPARE + "length(tour)").output
started = time.perf_counter()
for _ in range(DEPTH):
    branches = [best.fork() for _ in range(WIDTH)]
    lengths = [branch.run(MOVE).output for branch in branches]
    if min(lengths) < shortest:
        shortest = min(lengths)
        branches.append(best)
        best = branches.pop(lengths.index(shortest))
    for branch in branches:
        branch.cleanup()

seconds = time.perf_counter() - started
print(
    f"{DEPTH * WIDTH} branches in {seconds:.1f} s: the tour went from {first:.2f} to {shortest:.2f}"
)
print(f"The best branch took {len(best.history) - 1} steps.")
best.cleanup()
