"""Writes a first corpus for each target, from what the real kernel sends."""

import collections
import datetime as dt
import decimal
import fractions
import pathlib
import struct
import sys
import uuid
from importlib import import_module

HERE = pathlib.Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "kernels"))
dumps = import_module("pinfold_kernel.wire").dumps

shared = [1.5, "é\ud800", b"b", bytearray(2), -(2**70), None, True]
VALUES = [
    {(1, 2): shared, "again": [shared, {3}, frozenset()]},
    [dt.datetime.now(dt.UTC), dt.date.today(), dt.time(1), dt.timedelta(1), 1j],
    [decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.uuid4(), pathlib.PurePath("a")],
    [collections.Counter("ab"), collections.deque([1]), collections.OrderedDict(a=range(2))],
]
FAILURE = ("exception", "KeyError", "'k'", 2, 1, "Traceback", "")
FRAMES = [
    b"\x06N.",
    b"\x02text",
    b"\x04" + dumps(("text/html", b"<p>", "p")),
    *(b"\x05" + dumps(("echo", (value,), {})) for value in VALUES),
    b"\x07" + dumps(FAILURE),
    b"\x06" + dumps(VALUES[0]),
    b"\x06" + dumps((b"state", {"g": "it is a generator"}, (1, "", {"random": [3]}))),
]
fixture = bytes.fromhex((HERE.parent / "tests/fixtures/version-1.pinfold.hex").read_text())
manifest_end = 20 + struct.unpack_from("<Q", fixture, 12)[0]
CORPORA = {
    "value": [dumps(value) for value in VALUES],
    "kernel": [b"\xff".join([b"try: x = [lambda: 1]\nexcept: final_answer(f'{x}')", *FRAMES])],
    "saved": [fixture, fixture[20:manifest_end] + b"\0" + fixture[manifest_end:-32]],
    "frames": [
        struct.pack("<BII", 2, 0, 1) + b"9",
        b'{"install": ["a"]}',
        b'{"recovered": {"fault": {"crashed": "x"}, "state": "lost", "restarts": 1}}',
    ],
}
for target, seeds in CORPORA.items():
    (folder := HERE / "corpus" / target).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / f"seed-{number}").write_bytes(seed)
