"""Each contender behind one interface, set up as its own documentation recommends for speed."""

import ast
import atexit
import contextlib
import socket
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, Unpack

import eryx
import pydantic_monty
from smolagents import AgentLogger, DockerExecutor, LocalPythonExecutor, LogLevel

from pinfold import Sandbox, Settings

Run = Callable[[str], Any]


def add(a: int, b: int) -> int:
    return a + b


class Contender:
    name: str

    def adapt(self, code: str) -> str:
        """The same program in the contender's dialect. Its last line is its result."""
        return code

    def session(self) -> contextlib.AbstractContextManager[Run]:
        """A sandbox that keeps its variables, and has the tool `add`."""
        raise NotImplementedError

    def once(self, code: str, stack: contextlib.ExitStack) -> Any:
        """Creates a sandbox and runs the code. `stack` closes it."""
        raise NotImplementedError

    def round_trip(self, value: Any) -> Any:
        raise NotImplementedError


class Pinfold(Contender):
    name = "pinfold"

    def __init__(self, **settings: Unpack[Settings]) -> None:
        self._settings = settings

    @contextlib.contextmanager
    def session(self) -> Iterator[Run]:
        with Sandbox(tools={"add": add}, **self._settings) as sandbox:
            yield lambda code: sandbox.run(code).output

    def once(self, code: str, stack: contextlib.ExitStack) -> Any:
        return stack.enter_context(Sandbox(**self._settings)).run(code).output

    def round_trip(self, value: Any) -> Any:
        with Sandbox(**self._settings) as sandbox:
            sandbox.send_variables({"value": value})
            return sandbox.get_variable("value")


class Monty(Contender):
    name = "Monty"

    def __init__(self) -> None:
        self._pool = pydantic_monty.Monty(min_processes=2).__enter__()
        atexit.register(self._pool.__exit__, None, None, None)

    @contextlib.contextmanager
    def session(self) -> Iterator[Run]:
        with self._pool.checkout(limits={"max_suspensions": 10**9}) as session:
            yield lambda code: session.feed_run(code, external_lookup={"add": add})

    def once(self, code: str, stack: contextlib.ExitStack) -> Any:
        return stack.enter_context(self._pool.checkout()).feed_run(code)

    def round_trip(self, value: Any) -> Any:
        with self._pool.checkout() as session:
            return session.feed_run("value", inputs={"value": value})


class Eryx(Contender):
    name = "eryx"

    def __init__(self) -> None:
        self._factory = eryx.SandboxFactory(imports=["json", "re"], cache=True)
        self._pool = self._factory.create_pool(max_size=4, min_idle=2)
        atexit.register(self._pool.close)

    def adapt(self, code: str) -> str:
        return _assign_last_line(code).replace("add(total, i)", "await add(a=total, b=i)")

    @contextlib.contextmanager
    def session(self) -> Iterator[Run]:
        session = self._factory.create_session(
            callbacks=[{"name": "add", "fn": add, "description": ""}]
        )
        yield lambda code: session.execute(code).result

    def once(self, code: str, stack: contextlib.ExitStack) -> Any:
        return stack.enter_context(self._pool.acquire()).execute(code).result


class Smolagents(Contender):
    """Not isolated."""

    name = "smolagents"

    @contextlib.contextmanager
    def session(self) -> Iterator[Run]:
        # With a timeout it starts a thread for every step.
        executor = LocalPythonExecutor(["json"], timeout_seconds=None)
        executor.send_tools({"add": add})
        yield lambda code: executor(code).output


class SmolagentsDocker(Contender):
    """Its own Dockerfile installs the gateway from PyPI. This image has the same, ready made."""

    name = "smolagents"
    _IMAGE = "pinfold-bench-peer"

    def __init__(self, runtime_image: str) -> None:
        command = '["python3", "-m", "kernel_gateway", "--KernelGatewayApp.ip=0.0.0.0"]'
        dockerfile = f"FROM {runtime_image}\nUSER 0\nENTRYPOINT []\nEXPOSE 8888\nCMD {command}"
        build = ["docker", "build", "--quiet", "--tag", self._IMAGE, "-"]
        subprocess.run(build, input=dockerfile.encode(), capture_output=True, check=True)

    @contextlib.contextmanager
    def session(self) -> Iterator[Run]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        logger = AgentLogger(LogLevel.OFF)
        executor = DockerExecutor(
            [], logger, port=port, image_name=self._IMAGE, build_new_image=False
        )
        try:
            # It returns a value as its text.
            yield lambda code: ast.literal_eval(executor(code).output or "None")
        finally:
            executor.cleanup()

    def once(self, code: str, stack: contextlib.ExitStack) -> Any:
        return stack.enter_context(self.session())(code)


class CPython(Contender):
    """The benchmark's own interpreter. Not isolated."""

    name = "CPython"

    @contextlib.contextmanager
    def session(self) -> Iterator[Run]:
        namespace: dict[str, Any] = {"add": add}

        def run(code: str) -> Any:
            exec(_assign_last_line(code), namespace)
            return namespace["result"]

        yield run


def _assign_last_line(code: str) -> str:
    body, _, last = code.rpartition("\n")
    return f"{body}\nresult = {last}"
