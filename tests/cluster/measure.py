"""The figures in docs/kubernetes.md. It runs only if named, and wants a release build."""

import statistics

import httpx
import pytest
from harness.capacity import QUOTA, fill_and_drain
from harness.shell import Stopwatch

CONTENTS = {
    "idle": (QUOTA, "pass", "True"),
    "rows": (
        700,
        "rows = [{'id': i, 'name': f'row {i}', 'score': i / 7} for i in range(10_000)]",
        "len(rows) == 10_000 and rows[-1]['name'] == 'row 9999'",
    ),
    "bytes": (
        40,
        "import os, zlib; data = os.urandom(16 << 20); crc = zlib.crc32(data)",
        "zlib.crc32(data) == crc",
    ),
}
STEPS = 2000


@pytest.mark.parametrize("content", CONTENTS)
def test_capacity(replicas, report, content):
    report(f"{content}: {fill_and_drain(replicas, *CONTENTS[content])}")


def test_forwarding(replicas, report):
    owner, other, _ = replicas
    sandbox = owner.create("x = 0")
    with (
        httpx.Client(trust_env=False) as http,
        owner.pinfold(sandbox) as direct,
        other.pinfold(sandbox) as forwarded,
    ):
        code = "x += 1; x"
        ways = {
            "websocket, to the owner": lambda: direct.run(code).output,
            "websocket, forwarded": lambda: forwarded.run(code).output,
            "HTTP, to the owner": lambda: int(owner.evaluate(sandbox, code, send=http.request)),
            "HTTP, forwarded": lambda: int(other.evaluate(sandbox, code, send=http.request)),
        }
        times = {way: [] for way in ways}
        count = 0
        # In turns, so that noise falls on all alike, but not so often that switching counts.
        for way in [*ways] * (STEPS // 100):
            for _ in range(100):
                count += 1
                with Stopwatch() as stepping:
                    assert ways[way]() == count
                times[way].append(stepping.seconds * 1000)
    for way, each in times.items():
        percentiles = statistics.quantiles(each, n=100)
        report(f"a step over {way}: {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f} ms")
