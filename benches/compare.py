"""Times Pinfold's Python package beside its peers, in one run. Start it with `scripts/bench`.

Pinfold has its default settings, and each peer its fastest set-up. Contenders take turns, so that
a noisy machine treats them alike, and every result is checked.
"""

import contextlib
import itertools
import math
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from contenders import Contender, CPython, Eryx, Monty, Pinfold, Smolagents, SmolagentsDocker
from workloads import COMPUTE

from pinfold import Sandbox

SMALL_STEP = "n = n + 1\nn - n + 2"
# What a piece of work leaves open here is closed once the clock has stopped.
UNTIMED = contextlib.ExitStack()


@dataclass
class Row:
    name: str
    # Pinfold comes first. Each does the work once and returns the result.
    work: dict[str, Callable[[], Any]]
    expected: Any
    repeats: int
    operations: int = 1
    pause: float = 0.0
    turns: int = 5


def measure(row: Row) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in row.work}
    for turn, (name, work) in itertools.product(range(row.turns + 1), row.work.items()):
        # A turn is cut short for a contender that needs seconds. The first only warms up.
        deadline = time.perf_counter() + (2 if turn else 0.2)
        for _ in range(row.repeats):
            if row.pause:
                time.sleep(row.pause)
            started = time.perf_counter()
            result = work()
            ended = time.perf_counter()
            UNTIMED.close()
            if result != row.expected:
                sys.exit(f"{row.name}: {name} gave {result!r:.200}")
            del result
            if turn:
                times[name].append((ended - started) / row.operations)
            if ended > deadline:
                break
    return times


def report(row: Row, times: dict[str, list[float]]) -> None:
    (_, ours), *peers = times.items()
    median = statistics.median(ours)
    others = (
        f"{name} {duration(theirs)} ({theirs / median:.3g}x)"
        for name, theirs in ((name, statistics.median(each)) for name, each in peers)
    )
    mean = duration(statistics.fmean(ours))
    print(f"| {row.name} | {duration(median)} | {mean} | {', '.join(others)} |", flush=True)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


@contextlib.contextmanager
def running(contenders: list[Contender], setup: str, code: str) -> Iterator[dict[str, Any]]:
    """For each contender, a function that runs `code` in a session that has run `setup`."""
    with contextlib.ExitStack() as stack:
        work = {}
        for each in contenders:
            run = stack.enter_context(each.session())
            run(each.adapt(setup + "\nNone"))
            work[each.name] = lambda run=run, code=each.adapt(code): run(code)  # noqa: B008
        yield work


def first_result(contender: Contender, code: str) -> Callable[[], Any]:
    adapted = contender.adapt(code)
    return lambda: contender.once(adapted, UNTIMED)


def closing(work: Callable[[], Any]) -> Callable[[], Any]:
    def work_and_close() -> Any:
        with UNTIMED:
            return work()

    return work_and_close


def process(*command: str | Path) -> Callable[[], Any]:
    return lambda: subprocess.run(command, capture_output=True, check=True).stdout.strip()


def in_process_rows() -> Iterator[Row]:
    wasm, local = Pinfold(backend="wasm"), Pinfold(backend="local")
    monty, eryx, smolagents, cpython = Monty(), Eryx(), Smolagents(), CPython()

    first = {each.name: first_result(each, "1 + 1") for each in (wasm, monty, eryx)}
    yield Row("Wasm: new sandbox to first result, 20 ms apart", first, 2, 40, pause=0.02)
    cycle = {name: closing(work) for name, work in first.items()}
    yield Row("Wasm: create, run, close, back to back", cycle, 2, 1000)

    everyone = [wasm, eryx, monty, smolagents]
    with running(everyone, "n = 0", SMALL_STEP) as work:
        yield Row("Wasm: small step", work, 2, 2500)
    with running(
        [wasm, monty], "n = 0\nheld = [str(i % 10) * 2**20 for i in range(500)]", SMALL_STEP
    ) as work:
        yield Row("Wasm: small step, holding 500 MiB", work, 2, 2500)
    calls = "total = 0\nfor i in range(500):\n    total = add(total, i)\ntotal"
    with running([wasm, smolagents, monty, eryx], "", calls) as work:
        yield Row("Wasm: tool call", work, sum(range(500)), 20, operations=500)

    with Sandbox(backend="wasm") as parent:
        parent.run("n = 0\nrows = [{'id': i} for i in range(10_000)]")
        fork = {"pinfold": lambda: UNTIMED.enter_context(parent.fork()).run(SMALL_STEP).output}
        yield Row("Wasm: fork and a step, holding 10,000 dicts", fork, 2, 200)
        parent.run("held = [str(i % 10) * 2**20 for i in range(500)]")
        yield Row("Wasm: fork and a step, holding 500 MiB", fork, 2, 50)
    with Sandbox(backend="wasm") as parent:
        parent.run("n = 0")
        yield Row("Wasm: fork and a step", fork, 2, 500)

    table = [{"id": n, "name": f"row {n}", "score": n / 4} for n in range(100_000)]
    there_and_back = {each.name: lambda each=each: each.round_trip(table) for each in (wasm, monty)}
    yield Row("Wasm: 100,000 small dicts in and out", dict(there_and_back), table, 2)

    for name, source in COMPUTE.items():
        with cpython.session() as run:
            run(source + "\nNone")
            started = time.perf_counter()
            expected = run("work()")
            rounds = math.ceil(0.1 / (time.perf_counter() - started))
        with running([wasm, cpython, eryx, monty, smolagents], source, "work()") as work:
            yield Row(f"Wasm: compute, {name}", work, expected, 3)
        # Long enough to measure the interpreter, and not the step around it.
        with running([local, cpython], source, f"[work() for _ in range({rounds})][0]") as work:
            yield Row(f"Local: compute, {name}, for 0.1 s", work, expected, 1, turns=40)

    command = process(Path(sys.executable).with_name("pinfold"), "run", "-c", "1+1")
    python = process(sys.executable, "-c", "print(1+1)")
    yield Row(
        "`pinfold run -c 1+1`, whole process", {"pinfold": command, "python3": python}, b"2", 20
    )

    with running([local, monty], "n = 0", SMALL_STEP) as work:
        yield Row("Local: small step", work, 2, 2500)
    with running([local, monty], "", calls) as work:
        yield Row("Local: tool call", work, sum(range(500)), 10, operations=500)
    pandas = [f"pandas=={version('pandas')}"]
    fresh = process(sys.executable, "-c", "import pandas; print(pandas.Series([1, 1]).sum())")
    for warm in (0, 1):
        with_pandas = Pinfold(backend="local", packages=pandas, warm=warm)
        ours = first_result(with_pandas, "import pandas\nb'%d' % pandas.Series([1, 1]).sum()")
        name = f"Local with pandas: new sandbox to first result, `warm={warm}`"
        yield Row(name, {"pinfold": ours, "python3": fresh}, b"2", 20, pause=0.05)


def docker_rows() -> Iterator[Row]:
    script = Path(__file__).parents[1] / "scripts/test-image"
    if not (base := process(script)().decode()):
        print("| Docker: skipped, since there is no engine | | | |")
        return
    cold = Pinfold(backend="docker", docker={"base_image": base})
    with cold.session() as run:
        container = run("import socket\nsocket.gethostname()")
        image = process("docker", "inspect", "--format={{.Config.Image}}", container)()
    peer = SmolagentsDocker(image.decode())

    with running([cold, peer], "n = 0", SMALL_STEP) as work:
        yield Row("Docker: small step", work, 2, 100)
    with running(
        [cold], "", "total = 0\nfor i in range(50):\n    total = add(total, i)\ntotal"
    ) as work:
        yield Row("Docker: tool call", work, sum(range(50)), 5, operations=50)
    for name, ours in (
        ("cold", cold),
        ("`warm=1`", Pinfold(backend="docker", docker={"base_image": base}, warm=1)),
    ):
        starts = {each.name: first_result(each, "1 + 1") for each in (ours, peer)}
        # The pause lets the pool refill, so that it does not compete with the peer.
        yield Row(
            f"Docker: start to first result, {name}", starts, 2, 1, pause=3 * (ours is not cold)
        )


def idle_memory(count: int = 500) -> None:
    def private_kib() -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "VmPTE")))

    before = private_kib()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            run = stack.enter_context(Pinfold(backend="wasm").session())
            # The first step is slow enough that the second takes a checkpoint.
            run("total = sum(range(2_000_000))")
            run("total")
        each = (private_kib() - before) / count / 1024
    print(f"| Wasm: private memory of an idle sandbox, checkpoint included | {each:.2f} MiB | | |")


def main(wanted: list[str]) -> None:
    def selected(name: str) -> bool:
        return not wanted or any(part.lower() in name.lower() for part in wanted)

    peers = ", ".join(
        f"{name} {version(name)}" for name in ("smolagents", "pydantic-monty", "pyeryx")
    )
    print(f"{os.cpu_count()} cores, CPython {platform.python_version()}, {peers}")
    print("A ratio is the peer's median over Pinfold's: above 1, Pinfold is faster.\n")
    print("| Measure | Median | Mean | Peers |\n|---|---|---|---|")
    # First, while the process has no freed memory to reuse.
    if selected("Wasm: private memory"):
        idle_memory()
    groups = [in_process_rows()] * (wanted != ["Docker"]) + [docker_rows()] * selected("Docker")
    for row in itertools.chain(*groups):
        if selected(row.name):
            report(row, measure(row))


if __name__ == "__main__":
    main(sys.argv[1:])
