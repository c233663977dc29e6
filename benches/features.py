"""Times each feature through each interface, at a usual size and at ten times that.

Start it with `scripts/bench --features`. Other arguments select rows by name.
"""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from compare import duration
from e2b_code_interpreter import Sandbox as E2bSandbox

from pinfold import AsyncSandbox, Sandbox
from pinfold.smolagents import SandboxExecutor

PROGRAMS = Path(sys.executable).parent
KEY = "e2b_00"
MB = 1 << 20

Run = Callable[[str], Any]
# Given a size, it sets up and returns the work to time.
Feature = Callable[[int], Callable[[], Any]]

STEPS: dict[str, tuple[int, str]] = {
    "small step": (0, "sum([1, 2]) * 14"),
    "print lines": (10_000, "for i in range({n}): print('line', i)"),
    "value of rows": (5_000, "[{{'id': i, 'name': str(i)}} for i in range({n})]"),
    "lines of source": (1_000, ""),
}


def median(work: Callable[[], Any]) -> float:
    """Of as many runs as fit in half a second, and at least three, after one to warm up."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def row(interface: str, name: str, size: int, feature: Feature) -> None:
    label = f"{name}, {size:,}" if size else name
    if all(word in f"{interface} {label}" for word in sys.argv[1:]):
        times = [duration(median(feature(n))) for n in ((size, 10 * size) if size else (0,))]
        print(f"| {label} | {interface} | {' | '.join([*times, ''][:2])} |", flush=True)


def step_rows(interface: str, run: Run) -> None:
    for name, (size, template) in STEPS.items():

        def feature(n: int, template: str = template) -> Callable[[], Any]:
            code = template.format(n=n) or "".join(f"v = {i} + len('x')\n" for i in range(n))
            return lambda: run(code)

        row(interface, name, size, feature)


def sandbox_rows(interface: str, folder: Path, **settings: Any) -> None:
    with contextlib.ExitStack() as stack:

        def start(setup: str = "", **more: Any) -> Sandbox:
            sandbox = Sandbox(tools={"echo": lambda value: value}, **settings, **more)
            stack.enter_context(sandbox).run(setup)
            return sandbox

        def variables(n: int) -> Callable[[], Any]:
            sandbox, values = start(), {f"v{i}": i for i in range(n)}
            return lambda: sandbox.send_variables(values)

        def large_value(n: int) -> Callable[[], Any]:
            sandbox, data = start(), {"data": os.urandom(n * MB)}
            return lambda: (sandbox.send_variables(data), sandbox.get_variable("data"))  # type: ignore[func-returns-value]

        def large_file(n: int) -> Callable[[], Any]:
            sandbox, data = start(), os.urandom(n * MB)
            return lambda: (sandbox.write_file("f", data), sandbox.read_file("f"))  # type: ignore[func-returns-value]

        def files(n: int) -> Callable[[], Any]:
            sandbox = start()
            return lambda: [sandbox.write_file(f"d/{i}", b"x") for i in range(n)]  # type: ignore[func-returns-value]

        def calls(n: int, **guard: Any) -> Callable[[], Any]:
            sandbox = start(**guard)
            return lambda: sandbox.run(f"for i in range({n}): echo(i)")

        def fork(n: int) -> Callable[[], Any]:
            sandbox = start(f"rows = [{{'id': i}} for i in range({n})]")
            return lambda: _fork_and_step(sandbox)

        def save(n: int) -> Callable[[], Any]:
            sandbox = start(f"def f(): pass\nrows = [{{'id': i}} for i in range({n})]")
            path = folder / "state"
            return lambda: (sandbox.save(path), Sandbox.load(path, **settings).cleanup())  # type: ignore[func-returns-value]

        def history(n: int) -> Callable[[], Any]:
            sandbox = start()
            for i in range(n):
                sandbox.run(f"print(echo({i}))")
            return sandbox.history.to_json

        step_rows(interface, start().run)
        row(interface, "send variables", 100, variables)
        row(interface, "MiB in a value, in and out", 10, large_value)
        row(interface, "MiB in a file, in and out", 10, large_file)
        row(interface, "write files", 100, files)
        row(interface, "tool calls", 500, calls)
        row(interface, "guarded tool calls", 500, lambda n: calls(n, guard=lambda *_: None))
        row(interface, "fork and a step, rows held", 10_000, fork)
        row(interface, "save and load, rows held", 10_000, save)
        row(interface, "history as JSON, steps", 1000, history)


def _fork_and_step(sandbox: Sandbox) -> None:
    with sandbox.fork() as twin:
        twin.run("len(rows)")


def sdk_rows(url: str) -> None:
    options = {"api_url": url, "sandbox_url": url, "api_key": KEY}

    def cycle() -> None:
        with E2bSandbox.create(**options) as sandbox:
            sandbox.run_code("1 + 1")

    def large_file(n: int) -> Callable[[], Any]:
        data = os.urandom(n * MB)
        return lambda: (sandbox.files.write("f", data), sandbox.files.read("f", format="bytes"))

    def pause(n: int) -> Callable[[], Any]:
        sandbox.files.remove("f")
        sandbox.run_code(f"rows = [{{'id': i}} for i in range({n})]")
        return lambda: (sandbox.pause(), sandbox.connect())

    with E2bSandbox.create(**options) as sandbox:
        step_rows("E2B SDK", sandbox.run_code)
        row("E2B SDK", "create, run, kill", 0, lambda _: cycle)
        row("E2B SDK", "MiB in a file, in and out", 10, large_file)
        row("E2B SDK", "pause and resume, rows held", 10_000, pause)


@contextlib.contextmanager
def mcp() -> Iterator[Run]:
    """Speaks the protocol itself, so that no client's time is counted."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server: Any
    with subprocess.Popen([PROGRAMS / "pinfold", "mcp"], **pipes) as server:

        def ask(method: str, **params: Any) -> Any:
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())["result"]

        client = {"name": "bench", "version": "1"}
        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        yield lambda code: ask("tools/call", name="run_python", arguments={"code": code})


@contextlib.contextmanager
def daemon(folder: Path) -> Iterator[str]:
    variables = {"PINFOLD_SANDBOXD_API_KEY": KEY, "PINFOLD_DATA_DIR": str(folder)}
    command = [str(PROGRAMS / "sandboxd"), "--listen", "127.0.0.1:0", "--log-json"]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, env=os.environ | variables, stderr=log)
    try:
        while '"listening"' not in (text := (folder / "log").read_text()):
            if process.poll() is not None:
                sys.exit(text)
            time.sleep(0.05)
        yield f"http://{json.loads(text.splitlines()[-1])['address']}"
    finally:
        process.terminate()
        process.wait()


def main(folder: Path) -> None:
    print("| Feature | Interface | Time | At ten times the size |\n|---|---|---|---|")
    sandbox_rows("Python, Wasm", folder, backend="wasm")
    sandbox_rows("Python, Local", folder, backend="local")
    with asyncio.Runner() as runner:
        sandbox = runner.run(AsyncSandbox(backend="wasm").start())
        step_rows("async Python", lambda code: runner.run(sandbox.run(code)))
    with SandboxExecutor(backend="wasm") as executor:
        step_rows("smolagents", executor)
    command = [str(PROGRAMS / "pinfold"), "run", "-"]
    step_rows("the command", lambda code: subprocess.check_output(command, input=code.encode()))
    with mcp() as run:
        step_rows("MCP", run)
    with daemon(folder) as url:
        own = {"url": url, "api_key": KEY}
        sandbox_rows("Python, sandboxd", folder, backend="sandboxd", sandboxd=own)
        sdk_rows(url)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
