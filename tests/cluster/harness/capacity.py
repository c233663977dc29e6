"""Fills a replica under the manifests' limits, drains it, and resumes every sandbox."""

import itertools
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

from . import ROOT
from .shell import Stopwatch, run


def _setting(file, pattern):
    (value,) = re.findall(pattern, (ROOT / "deploy/kubernetes" / file).read_text())
    return int(value)


QUOTA = _setting("sandboxd.toml", r"max_sandboxes = (\d+)")
MEMORY_GIB = _setting("deployment.yaml", r"limits: { memory: (\d+)Gi }")
# Running steps may use up the drain's timeout before saving starts.
SECONDS_TO_SAVE = _setting("deployment.yaml", r"terminationGracePeriodSeconds: (\d+)") - _setting(
    "deployment.yaml", r"--drain-timeout=(\d+)"
)


def fill_and_drain(replicas, count, code, check):
    """Each of `count` sandboxes runs `code`, and `check` must hold after it has moved."""
    leaving, *staying = replicas
    limits = [f"--memory={MEMORY_GIB}g", f"--memory-swap={MEMORY_GIB}g"]
    run("docker", "update", *limits, *(replica.container for replica in replicas))

    empty = leaving.memory_mib()
    with ThreadPoolExecutor(4) as pool:
        sandboxes = list(pool.map(leaving.create, (f"n = {n}\n{code}" for n in range(count))))
        # After one step a sandbox may have no checkpoint yet, and would look smaller.
        list(pool.map(leaving.evaluate, sandboxes, itertools.repeat("pass")))
    full = leaving.memory_mib()

    seconds = leaving.save_all(SECONDS_TO_SAVE)

    resumes = []
    for n, (sandbox, replica) in enumerate(zip(sandboxes, itertools.cycle(staying))):
        with Stopwatch() as resuming:
            assert replica.evaluate(sandbox, f"n, {check}") == f"({n}, True)"
        resumes.append(resuming.seconds * 1000)
    resumed = sum(replica.memory_mib() - empty for replica in staying)
    return (
        f"{count} sandboxes in {full:.0f} MiB ({empty:.0f} without any, "
        f"{(full - empty) / count:.2f} each), saved in {seconds:.1f} s, "
        f"resumed in {statistics.median(resumes):.0f} ms and {resumed / count:.2f} MiB each"
    )
