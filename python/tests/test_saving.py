"""Fork, save and load."""

import asyncio
import struct
import sys
from pathlib import Path

import pytest
from conftest import TOOLS
from test_state_format import CASES, UNSAVEABLE

from pinfold import AsyncSandbox, InterpreterError, Sandbox, SandboxError

VERSION_1 = Path(__file__).parents[2] / "tests/fixtures/version-1.pinfold.hex"
STATE = """
import collections, dataclasses, enum, os, random, tempfile
from math import sqrt
class Color(enum.Enum):
    RED = 1
@dataclasses.dataclass
class Point:
    x: float
    color: Color = Color.RED
    def norm(self): return sqrt(self.x ** 2)
def total(extra=collections.Counter('aa')): return add(len(points), extra['a'])
points = [Point(-3)]
index = {'all': points}
random.seed(7)
os.makedirs('data/empty')
with open('data/é.bin', 'wb') as file: file.write(bytes(range(256)))
os.utime('data/é.bin', (1e9, 1e9))
os.symlink('data/é.bin', 'link')
open(os.path.join(tempfile.gettempdir(), 'scratch'), 'w').close()
"""
CHECK = """(
    index['all'] is points, points[0].norm(), points[0] == Point(-3, Color.RED), total(), random.random(),
    len(open('link', 'rb').read()), os.readlink('link'), os.listdir('data/empty'), os.stat('link').st_mtime,
    os.path.exists(os.path.join(tempfile.gettempdir(), 'scratch')),
)"""
EXPECTED = (True, 3.0, True, 3, 0.32383276483316237, 256, "data/é.bin", [], 1e9, True)


@pytest.fixture(scope="module")
def saved_on_wasm(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "state.pinfold"
    with Sandbox(backend="wasm", tools=TOOLS) as sandbox:
        sandbox.run(STATE)
        assert sandbox.save(path) == {}
    return path


def test_a_state_saved_on_wasm_resumes_anywhere_and_comes_back(
    any_backend, saved_on_wasm, tmp_path
):
    with Sandbox.load(saved_on_wasm, backend=any_backend, tools=TOOLS) as sandbox:
        sandbox.save(tmp_path / "again")
        assert sandbox.run(CHECK).output == EXPECTED
    with Sandbox.load(tmp_path / "again", backend="wasm", tools=TOOLS) as sandbox:
        assert sandbox.run(CHECK).output == EXPECTED


@pytest.mark.parametrize("backend", ["wasm", "local"])
def test_a_file_of_version_1_still_opens(backend, tmp_path):
    (tmp_path / "old").write_bytes(bytes.fromhex(VERSION_1.read_text()))
    rules = [{"tool": "echo", "max_calls": 1}]
    with Sandbox.load(tmp_path / "old", backend=backend, tools=TOOLS, rules=rules) as sandbox:
        assert sandbox.run(CHECK).output == EXPECTED
        with pytest.raises(InterpreterError, match="may be called 1 times"):
            sandbox.run("echo(1)")


def portable(cases):
    def is_portable(case):
        return case.needs == "sqlite3" or (
            isinstance(case.needs, tuple) and case.needs <= sys.version_info
        )

    return [pytest.param(case, id=case.name) for case in cases if is_portable(case)]


@pytest.mark.parametrize(("saver", "loader"), [("wasm", "local"), ("local", "wasm")])
@pytest.mark.parametrize("case", portable(CASES))
def test_each_kind_of_state_crosses_between_real_sandboxes(case, saver, loader, tmp_path):
    with Sandbox(backend=saver, tools=TOOLS) as sandbox:
        for step in case.steps:
            try:
                sandbox.run(step)
            except InterpreterError as error:
                assert "raise" in step or "1 / 0" in step, error
        sandbox.save(tmp_path / "state")
    with Sandbox.load(tmp_path / "state", backend=loader, tools=TOOLS) as sandbox:
        assert sandbox.run(case.check).output == case.expected


@pytest.mark.parametrize("case", portable(UNSAVEABLE))
def test_what_cannot_be_saved_is_named_or_skipped(case, tmp_path):
    with Sandbox(backend="wasm") as sandbox:
        for step in [*case.steps, "keep = 1"]:
            sandbox.run(step)
        with pytest.raises(SandboxError, match=f"`{next(iter(case.expected))}`"):
            sandbox.save(tmp_path / "state")
        assert not list(tmp_path.iterdir())
        assert sandbox.save(tmp_path / "state", skip_unsaveable=True).keys() == case.expected.keys()
    with Sandbox.load(tmp_path / "state") as sandbox:
        assert ("keep" in (names := sandbox.run("dir()").output), case.expected.keys() & names) == (
            True,
            set(),
        )


def test_a_damaged_or_newer_file_is_refused(saved_on_wasm, tmp_path):
    whole = saved_on_wasm.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    damaged = [(whole[:size], "truncated") for size in (9, 40, len(whole) - 1)]
    damaged += [
        (flipped, "altered"),
        (b"", "not a file that Pinfold saved"),
        (whole[:8] + struct.pack("<I", 2) + whole[12:], "upgrade Pinfold"),
    ]
    for content, reason in damaged:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(SandboxError, match=reason):
            Sandbox.load(tmp_path / "bad")


def test_a_file_cannot_widen_its_loader_or_run_on_the_host(tmp_path):
    marker = tmp_path / "mounted/marker"
    marker.parent.mkdir()
    settings = {"network": True, "mounts": [f"{marker.parent}:in:rw"], "env": {"SECRET": "s3cr3t"}}
    with Sandbox(backend="local", **settings) as sandbox:
        sandbox.run("open('in/host', 'w').write('host' + 'file'); import socket")
        sandbox.save(tmp_path / "wide")
        sandbox.run(
            f"class Trap:\n    def __reduce__(self): return open, ({str(marker)!r}, 'w')\ntrap = Trap()"
        )
        sandbox.save(tmp_path / "trap")
    assert not any(
        secret in (tmp_path / "wide").read_bytes() for secret in (b"s3cr3t", b"hostfile")
    )
    with Sandbox.load(tmp_path / "wide", backend="local") as sandbox:
        assert sandbox.list_files() == []
        with pytest.raises(InterpreterError, match="PermissionError"):
            sandbox.run("socket.socket()")
    with pytest.raises(SandboxError, match="socket is not allowed"):
        Sandbox.load(tmp_path / "wide", authorized_imports=[])
    with pytest.raises(SandboxError, match="cannot load"):
        Sandbox.load(tmp_path / "trap", backend="local", allow_pickle=True)
    assert not marker.exists()


def test_packages_travel_and_choose_the_backend(tmp_path):
    with Sandbox(packages=["pandas"]) as sandbox:
        sandbox.install_packages(["tabulate"])
        sandbox.run(
            "import pandas, numpy, tabulate; frame = pandas.DataFrame({'a': [1, 2]}); numpy.random.seed(1)"
        )
        sandbox.save(tmp_path / "state")
        with sandbox.fork() as twin:
            assert twin.run("numpy.random.rand(), tabulate.__name__").output == (
                0.417022004702574,
                "tabulate",
            )
    with Sandbox.load(tmp_path / "state") as sandbox:
        assert (sandbox.backend, sandbox.run("int(frame.a.sum())").output) == ("local", 3)


def test_a_fork_is_a_copy_with_a_life_of_its_own(any_backend):
    secret = object()
    tools = {**TOOLS, "get": lambda: secret, "is_it": lambda value: value is secret}
    with Sandbox(backend=any_backend, tools=tools) as parent:
        parent.run(STATE + "handle = get()")
        with parent.fork() as seeded:
            parent.run("points.clear(); os.remove('link'); random.seed()")
            assert seeded.run(CHECK).output == EXPECTED
            assert (
                seeded.run("is_it(handle)").output,
                len(seeded.history),
                len(parent.history),
            ) == (True, 3, 2)
        twin = parent.fork()
        drawn = parent.run("random.random()").output
    with twin:
        assert twin.run("random.random()").output != drawn
        assert twin.list_files("data") == ["empty/", "é.bin"]


@pytest.mark.parametrize("backend", ["wasm", "sandboxd"], indirect=True)
@pytest.mark.parametrize("megabytes", [0, 20])
def test_on_wasm_a_fork_is_exact(backend, megabytes):
    with Sandbox(backend=backend, timeout=0.5) as parent:
        parent.run(f"""
import sqlite3, tempfile
heap = bytearray(b'x' * ({megabytes} << 20) + b'a')
numbers = (n for n in range(9)); next(numbers)
counter = (lambda seen: lambda: seen.append(1) or len(seen))([])
log = open('log', 'w'); log.write('buffered ')
nameless = tempfile.TemporaryFile(); nameless.write(b'n'); nameless.flush()
db = sqlite3.connect('db'); db.execute('create table t (x)'); db.commit()""")
        step = """heap[-1] += 1; log.write(str(next(numbers))); log.flush(); nameless.write(b'm'); nameless.seek(0)
db.execute('insert into t values (1)'); db.commit()
heap[-1:].decode(), counter(), open('log').read(), nameless.read(), db.execute('select count(*) from t').fetchone()"""
        first, second = parent.fork(), parent.fork()
        for each in (first, parent, second):
            assert each.run(step).output == ("b", 1, "buffered 1", b"nm", (1,))
        with pytest.raises(InterpreterError, match="rolled back"):
            first.run("heap[-1] = 0\nwhile True: pass")
        grandchild = first.fork()
        for each in (first, second, grandchild):
            assert each.run(step).output == ("c", 2, "buffered 12", b"nmm", (2,))
            each.cleanup()


def test_elsewhere_a_fork_names_what_it_cannot_copy():
    with Sandbox(backend="local") as parent:
        parent.run("numbers = (n for n in [1]); keep = 1")
        with pytest.raises(SandboxError, match="`numbers`"):
            parent.fork()
        with parent.fork(skip_unsaveable=True) as twin:
            assert twin.variable_names() == ["keep"]


def test_async(tmp_path):
    async def main():
        async with AsyncSandbox(tools=TOOLS) as parent:
            await parent.run("x = 1")
            twins = await asyncio.gather(parent.fork(), parent.fork())
            assert [(await twin.run("x = add(x, 1); x")).output for twin in twins] == [2, 2]
            await twins[0].save(tmp_path / "state")
        async with AsyncSandbox.load(tmp_path / "state") as loaded:
            assert await loaded.get_variable("x") == 2

    asyncio.run(main())


def test_the_largest_variables_are_named_when_all_do_not_fit(tmp_path):
    with Sandbox(backend="wasm", max_value_mb=4) as sandbox:
        sandbox.run("small = 1; medium = bytes(2 << 20); large = bytes(3 << 20); alias = large")
        assert list(sandbox.save(tmp_path / "s", skip_unsaveable=True)) == ["alias", "large"]
        with pytest.raises(SandboxError, match=r"missing/folder`: No such file"):
            sandbox.save(tmp_path / "missing/folder/s", skip_unsaveable=True)
    with Sandbox.load(tmp_path / "s") as sandbox:
        assert sandbox.variable_names() == ["small", "medium"]


@pytest.mark.parametrize("name", ["local", "docker", "sandboxd"])
def test_saving_near_the_memory_limit_loses_nothing(name, prepare_backend, tmp_path):
    settings = {
        "backend": prepare_backend(name),
        "sandboxd": {"template": "local"},
        "memory_mb": 200,
    }
    with Sandbox(**settings) as sandbox:
        sandbox.run("pieces = [bytes([n]) * 2**20 for n in range(110)]")
        sandbox.save(tmp_path / "s")
        with sandbox.fork() as twin:
            assert twin.run("pieces[109][-1]").output == 109
        with Sandbox.load(tmp_path / "s", **settings) as loaded:
            assert loaded.run("pieces[109][-1]").output == 109
        assert sandbox.run("len(pieces)").output == 110
        with pytest.raises(InterpreterError, match="ran out of memory"):
            sandbox.run("import time; more = b'x' * (150 << 20); time.sleep(5)")


def test_the_working_folder_and_the_import_path_travel(backend, tmp_path):
    with Sandbox(backend="wasm") as sandbox:
        sandbox.write_file("project/lib/helper.py", "def answer(): return 42")
        sandbox.run("import os, sys; os.chdir('project'); sys.path.insert(0, 'lib'); import helper")
        sandbox.save(tmp_path / "s")
    with Sandbox.load(tmp_path / "s", backend=backend) as sandbox:
        assert sandbox.run("helper.answer(), os.listdir()").output == (42, ["lib"])


def test_files_that_cannot_be_read_are_named(prepare_backend, tmp_path):
    with Sandbox(backend=prepare_backend("docker")) as sandbox:
        sandbox.write_file("shut/file", "")
        sandbox.write_file("secret", "")
        sandbox.run("import os; os.chmod('shut', 0); os.chmod('secret', 0); os.mkfifo('pipe')")
        skipped = sandbox.save(tmp_path / "s", skip_unsaveable=True)
    assert list(skipped) == ["/workspace/pipe", "/workspace/secret", "/workspace/shut"]


def test_a_fork_has_the_same_mounts_after_the_host_has_moved(tmp_path, monkeypatch):
    (tmp_path / "data/mine").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with Sandbox(backend="local", mounts=["data:data"]) as sandbox:
        monkeypatch.chdir("/")
        with sandbox.fork() as twin:
            assert twin.run("import os; os.listdir('data')").output == ["mine"]
