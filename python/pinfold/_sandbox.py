"""`Sandbox` and `AsyncSandbox`: the same operations, driven in two ways."""

from __future__ import annotations

import contextvars
import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from ._boundary import Boundary
from ._drive import BlockingDriver, drive
from ._guard import Guard, judge_with
from ._kernel.protocol import CALL_METHOD
from ._native import REENTRY, Core
from ._parameters import signature_of
from ._records import StepRecord
from ._types import CodeOutput, OutputCallback, SandboxError, Settings

if TYPE_CHECKING:
    from ._native import History, Operation, _Facts, _Hooks, _Tools

T = TypeVar("T")
Tools = Mapping[str, Callable[..., Any]]
Path = str | os.PathLike[str]

# The steps that the current code is running inside of, as a tool. Each is a list that holds its
# sandbox until the step ends: a task that a tool has started may outlive it.
_ENCLOSING: contextvars.ContextVar[tuple[list[Core], ...]] = contextvars.ContextVar(
    "pinfold_enclosing_steps", default=()
)


def _default_final_answer(answer: Any) -> Any:
    return answer


_default_final_answer.__qualname__ = "final_answer"


class _Base:
    backend: str
    """The name of the backend that runs the code."""
    backend_reason: str
    """Why that backend was chosen."""
    id: str | None
    """By which other clients can attach to it, on the e2b and sandboxd backends."""
    history: History
    """Its most recent steps."""
    _saved: Path | None = None

    def __init__(
        self,
        *,
        tools: Tools | None = None,
        guard: Guard | None = None,
        on_step: Callable[[StepRecord], object] | None = None,
        config: Path | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        self._boundary = Boundary()
        self._native = Core(self._boundary, config, _finite(settings))
        self._tool_table = _describe(tools or {})
        self._guard, self._on_step = guard, on_step

    @classmethod
    def load(cls, path: Path, **options: Any) -> Self:
        """A new sandbox with the state in a file that `save` wrote. The options are those of any
        sandbox: the file has no settings and no tools."""
        sandbox = cls.__new__(cls)
        sandbox._saved = path
        sandbox.__init__(**options)  # type: ignore[misc]
        return sandbox

    def cancel(self) -> None:
        """Stops the running step, from any thread. With no step running, it does nothing."""
        self._native.cancel()

    @property
    def _core(self) -> Core:
        """For an operation that waits its turn, which inside a tool would be for ever."""
        if (steps := _ENCLOSING.get()) and any(self._native in step for step in steps):
            raise SandboxError(REENTRY)
        return self._native

    def _with_own_tools(self, table: _Tools) -> _Tools:
        return [
            ("final_answer", _default_final_answer, None, (["answer"], False)),
            (CALL_METHOD, self._boundary.call_method, None, ([], False)),
            *table,
        ]

    def _hooks(self) -> _Hooks:
        judge = self._guard and judge_with(self._guard)
        return self._with_own_tools(self._tool_table), judge, self._on_step

    def _start(self) -> Operation[tuple[_Facts, list[str]]]:
        return self._native.start(self._hooks(), self._saved)

    def _started(self, facts: _Facts, absent_libraries: list[str]) -> None:
        self.backend, self.backend_reason, self.id, self.history = facts
        self._boundary.absent_libraries = absent_libraries

    def _fork(self, skip: bool) -> tuple[Self, Operation[_Facts]]:
        twin = object.__new__(type(self))
        twin._boundary = Boundary()
        twin._native = self._native.twin(twin._boundary)
        twin._tool_table, twin._guard, twin._on_step = self._tool_table, self._guard, self._on_step
        return twin, self._core.fork(twin._native, twin._hooks(), skip)

    def _forked(self, facts: _Facts, parent: _Base) -> Self:
        self._started(facts, [])
        self._boundary.copy_from(parent._boundary)
        return self

    def _write_file(self, path: Path, data: str | bytes) -> Operation[None]:
        return self._native.write_file(
            os.fspath(path), data.encode() if isinstance(data, str) else data
        )


class Sandbox(_Base):
    """An isolated Python interpreter that keeps its variables from step to step.

    Tools run on the thread that called `run`. Calls from several threads take turns.
    """

    def __init__(
        self,
        *,
        tools: Tools | None = None,
        guard: Guard | None = None,
        on_step: Callable[[StepRecord], object] | None = None,
        config: Path | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(tools=tools, guard=guard, on_step=on_step, config=config, **settings)
        self._make_driver()
        self._started(*self._drive(self._start()))

    def _make_driver(self) -> None:
        self._driver = BlockingDriver()
        self._drive = self._driver.drive

    def run(self, code: str, *, on_output: OutputCallback | None = None) -> CodeOutput:
        """Runs one step. `on_output(stream, content)` gets its output as it comes.

        Raises `InterpreterError` if the code fails.
        """
        step = [self._core]
        token = _ENCLOSING.set((*_ENCLOSING.get(), step))
        try:
            return self._drive(step[0].run(code, on_output))
        finally:
            step.clear()
            _ENCLOSING.reset(token)

    def send_tools(self, tools: Tools) -> None:
        """Replaces the set of tools."""
        self._drive(self._core.send_tools(self._with_own_tools(table := _describe(tools))))
        self._tool_table = table

    def send_variables(self, variables: Mapping[str, Any]) -> None:
        """Sets global variables, to copies of these values."""
        self._drive(self._core.send_variables(dict(variables), False))

    def get_variable(self, name: str) -> Any:
        """Fetches a copy of a global variable, whole."""
        return self._drive(self._core.get_variable(name))

    def delete_variable(self, name: str) -> None:
        self._drive(self._core.delete_variable(name))

    def variable_names(self) -> list[str]:
        """The global variables, without modules, functions and classes."""
        return self._drive(self._core.variable_names())

    def install_packages(self, requirements: Iterable[str]) -> None:
        """Installs wheels, given as requirements or as import names."""
        self._boundary.absent_libraries = self._drive(
            self._core.install_packages(_listed(requirements))
        )

    def read_file(self, path: Path) -> bytes:
        """Reads a file in the workspace. Files can be used during a step, too."""
        return self._drive(self._native.read_file(os.fspath(path)))

    def write_file(self, path: Path, data: str | bytes) -> None:
        """Writes a file in the workspace. Text is written as UTF-8."""
        self._drive(self._write_file(path, data))

    def list_files(self, path: Path = "") -> list[str]:
        """The names in a folder of the workspace. A folder's name ends in `/`."""
        return self._drive(self._native.list_files(os.fspath(path)))

    def fork(self, *, skip_unsaveable: bool = False) -> Self:
        """A new sandbox with the same variables, files, tools, settings and history.

        On Wasm it is a copy of the memory. Elsewhere it gets what `save` keeps.
        """
        twin, operation = self._fork(skip_unsaveable)
        twin._make_driver()
        return twin._forked(self._drive(operation), self)

    def save(self, path: Path, *, skip_unsaveable: bool = False) -> dict[str, str]:
        """Saves its variables, imports, functions, classes, packages and files, for `load`.

        Anything else, such as a generator, is named in a `SandboxError`. With `skip_unsaveable`
        it is left out instead, and returned with the reason.
        """
        return self._drive(self._core.save(path, skip_unsaveable))

    def cleanup(self) -> None:
        """Stops the sandbox and removes its workspace. Calling it again does nothing."""
        if operation := self._core.cleanup():
            self._drive(operation)
            self._driver.close()
            self._boundary.clear()

    def _resend_variables(self, variables: dict[str, Any]) -> None:
        self._drive(self._core.send_variables(variables, True))

    def _missing_modules(self, modules: list[str]) -> list[str]:
        return self._drive(self._core.missing_modules(modules))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.cleanup()


class AsyncSandbox(_Base):
    """`Sandbox` for asyncio. It starts when it is entered, awaited or first used.

    Tools run on the event loop. Cancelling the task that awaits a step stops the step.
    """

    _starting: Any = None

    async def start(self) -> Self:
        import asyncio

        self._starting = self._starting or asyncio.Lock()
        async with self._starting:
            if not hasattr(self, "backend"):
                self._started(*await drive(self._start()))
        return self

    async def _drive(self, begin: Callable[[], Operation[T]]) -> T:
        if not hasattr(self, "backend"):
            await self.start()
        return await drive(begin())

    async def run(self, code: str, *, on_output: OutputCallback | None = None) -> CodeOutput:
        step = [self._core]
        token = _ENCLOSING.set((*_ENCLOSING.get(), step))
        try:
            return await self._drive(lambda: step[0].run(code, on_output))
        finally:
            step.clear()
            _ENCLOSING.reset(token)

    async def send_tools(self, tools: Tools) -> None:
        table = _describe(tools)
        await self._drive(lambda: self._core.send_tools(self._with_own_tools(table)))
        self._tool_table = table

    async def send_variables(self, variables: Mapping[str, Any]) -> None:
        await self._drive(lambda: self._core.send_variables(dict(variables), False))

    async def get_variable(self, name: str) -> Any:
        return await self._drive(lambda: self._core.get_variable(name))

    async def delete_variable(self, name: str) -> None:
        await self._drive(lambda: self._core.delete_variable(name))

    async def variable_names(self) -> list[str]:
        return await self._drive(lambda: self._core.variable_names())

    async def install_packages(self, requirements: Iterable[str]) -> None:
        listed = _listed(requirements)
        self._boundary.absent_libraries = await self._drive(
            lambda: self._core.install_packages(listed)
        )

    async def read_file(self, path: Path) -> bytes:
        return await self._drive(lambda: self._native.read_file(os.fspath(path)))

    async def write_file(self, path: Path, data: str | bytes) -> None:
        await self._drive(lambda: self._write_file(path, data))

    async def list_files(self, path: Path = "") -> list[str]:
        return await self._drive(lambda: self._native.list_files(os.fspath(path)))

    async def fork(self, *, skip_unsaveable: bool = False) -> Self:
        twin, operation = (await self.start())._fork(skip_unsaveable)
        return twin._forked(await drive(operation), self)

    async def save(self, path: Path, *, skip_unsaveable: bool = False) -> dict[str, str]:
        return await self._drive(lambda: self._core.save(path, skip_unsaveable))

    async def cleanup(self) -> None:
        if operation := self._core.cleanup():
            await drive(operation)
            self._boundary.clear()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_exception: object) -> None:
        await self.cleanup()


def _describe(tools: Tools) -> _Tools:
    table: _Tools = []
    for name, tool in tools.items():
        if not callable(tool):
            raise SandboxError(f"the tool {name!r} is not callable")
        doc = getattr(tool, "description", None) or tool.__doc__
        table.append((name, tool, doc if isinstance(doc, str) else None, signature_of(tool)))
    return table


def configured_packages(config: Path | None, settings: Settings) -> list[str]:
    return Core(Boundary(), config, _finite(settings)).packages


def _finite(settings: Settings) -> dict[str, Any]:
    """An infinite timeout is no timeout."""
    return {key: None if value == math.inf else value for key, value in settings.items()}


def _listed(requirements: Iterable[str]) -> list[str]:
    return [requirements] if isinstance(requirements, str) else list(requirements)
