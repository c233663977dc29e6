"""Owns a sandbox's namespace and answers the host's requests."""

import atexit
import builtins
import contextlib
import gc
import importlib
import importlib.util
import io
import math
import os
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from . import failure, notebook, packages, preview, randomness, sources, tools, wire
from .displays import Displays
from .policy import Policy
from .protocol import (
    CALL_METHOD,
    CANDIDATE,
    DONE,
    FAILED,
    FINAL_ANSWER,
    OUTPUT,
    UNLESS_STOPPING,
    Transport,
)
from .stop import STEP_FILE_PREFIX, Stopper
from .streams import Streams, no_input

_ALLOW_TOP_LEVEL_AWAIT = 0x2000
_CO_COROUTINE = 0x80
_MAX_CANCEL_ROUNDS = 100
# What a value such as a date counts toward the size of an output, which bounds the time it takes.
_OUTPUT_OBJECT_SIZE = 256
_NONE = wire.dumps(None)
_MODULE_NAMES = {*vars(ModuleType("")), "__builtins__", "__annotations__", "__annotate__"}
_MODULE_NAMES |= {"__conditional_annotations__", "__warningregistry__"}
_MATH_NAMES = "ceil floor log exp sqrt sin cos tan asin acos atan atan2 degrees radians"
_MATH_FUNCTIONS = {name: getattr(math, name) for name in _MATH_NAMES.split()}


class _CompileError(Exception):
    """The step did not compile, for the reason in `args[0]`."""


class Kernel:
    """Each method under "Requests" is one that the host can name."""

    def __init__(self, transport: Transport) -> None:
        self.stopper = Stopper()
        self._transport = transport
        self._streams = Streams(transport)
        self._displays = Displays(transport)
        self._tools: dict[str, Callable[..., Any]] = {}
        self._value_limit, self._text_limit = sys.maxsize, 1000
        self._sources = sources.Sources()
        self._policy: Policy | None = None
        self._steps = 0
        self._filename = ""
        # The working folder at the first request.
        self._workspace = ""
        self._announcement = ""
        self._staged: list[bytes] = []
        self._output: Any = None
        self._event_loop: Any = None
        self._given: dict[str, Any] | None = None

        sys.modules["__main__"] = main = ModuleType("__main__")
        sys.argv = [""]
        sys.dont_write_bytecode = True
        self._namespace = vars(main)
        self._namespace["__builtins__"] = builtins
        final_answer = self._proxy("final_answer", "Ends the task with this answer.")
        vars(builtins).update(
            {
                OUTPUT: None,
                FINAL_ANSWER: final_answer,
                UNLESS_STOPPING: self.stopper.unless_stopping,
            },
            **{CALL_METHOD: self._proxy(CALL_METHOD, None)},
            final_answer=final_answer,
            display=self._displays.display,
            input=no_input,
            exit=sys.exit,
            quit=sys.exit,
        )

    def handle(self, request: bytes) -> tuple[int, bytes]:
        """Serves one request. Returns the kind and the body of the frame that ends it."""
        try:
            self._workspace = self._workspace or os.getcwd()
            return DONE, self._dispatch(request) or _NONE
        except _CompileError as error:
            report = failure.of_compile(error.args[0])
        except BaseException as error:
            self.stopper.reset()
            report = failure.of_run(error, self._filename, self._text_limit)
        finally:
            self.stopper.reset()
            self._streams.restore()
        return FAILED, wire.dumps(tuple(report))

    # Requests.

    def batch(self, requests: list[bytes]) -> None:
        for request in requests:
            self._dispatch(request)

    def configure(
        self,
        env: dict[str, str],
        policy: tuple[list[str], list[str]] | None,
        smolagents: bool,
        allow_pickle: bool,
    ) -> None:
        """Replaces the settings of any client before. A sole one need not send the defaults."""
        os.environ.update(env)
        wire.allow_pickle(allow_pickle)
        self._policy = policy and Policy(*policy)
        self._namespace["__builtins__"] = self._policy.builtins() if self._policy else builtins
        if smolagents and self._given is None:
            self._namespace.update(_MATH_FUNCTIONS | self._namespace)
            self._given = {}

    def add_packages(self, folder: str) -> None:
        packages.add_folder(folder)

    def missing_modules(self, names: list[str]) -> bytes:
        return wire.dumps([name for name in names if not packages.has(name)])

    def set_tools(self, docs: dict[str, str | None]) -> None:
        for name, tool in self._tools.items():
            if self._namespace.get(name) is tool:
                del self._namespace[name]
        self._tools = {name: self._proxy(name, doc) for name, doc in docs.items()}
        self._namespace.update(self._tools)

    def set_variable(self, name: str, value: Any) -> None:
        self._tools.pop(name, None)
        self._namespace[name] = value
        if self._given is not None:
            self._given[name] = value

    def rebind_variable(self, name: str) -> None:
        """Undoes assignments to a variable that the host sent, but not changes inside it."""
        self._namespace[name] = (self._given or {})[name]

    def get_variable(self, name: str, limit: int) -> bytes:
        return wire.dumps(self._variable(name), limit)

    def delete_variable(self, name: str) -> None:
        self._variable(name)
        del self._namespace[name]
        if self._given is not None:
            self._given.pop(name, None)

    def variable_names(self) -> bytes:
        names = [
            name
            for name, value in self._namespace.items()
            if not (name.startswith("__") or callable(value) or isinstance(value, ModuleType))
        ]
        return wire.dumps(names)

    def decode_source(self, script: bytes) -> bytes:
        lines = b"\n".join(script.splitlines())
        try:
            return wire.dumps(importlib.util.decode_source(lines))
        except (SyntaxError, UnicodeError, LookupError) as error:
            advice = "save the file as UTF-8, or name its encoding in a `# coding:` line"
            raise _CompileError(SyntaxError(f"{error}; {advice}")) from None

    def check(self, source: str) -> None:
        _compile(source, "<step>")

    def run(
        self,
        number: int,
        source: str,
        rewritten: str,
        defines_code: bool,
        limits: tuple[int, int, int],
    ) -> bytes | None:
        output_limit, self._value_limit, self._text_limit = limits
        output = self._execute(number, source, rewritten, defines_code)
        return None if output is None else self._encode_output(output, output_limit)

    def run_cell(
        self,
        number: int,
        source: str,
        rewritten: str,
        defines_code: bool,
        env: dict[str, str],
        limit: int,
    ) -> bytes | None:
        """Runs a notebook's cell. Its result is its value in each format that it has."""
        self._text_limit = limit
        with notebook.cell(env):
            output = self._execute(number, source, rewritten, defines_code)
            return None if output is None else notebook.result(output, limit)

    def enter(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)

    def reseed(self) -> None:
        randomness.reseed()

    def save(self, skip: bool, keep_handles: bool, limit: int) -> bytes:
        names = [
            name
            for name, value in self._namespace.items()
            if name not in _MODULE_NAMES
            and name not in self._tools
            and not (self._given is not None and _MATH_FUNCTIONS.get(name, self) is value)
        ]
        state, scope = self._state()
        data, reasons = state.dump(scope, names, keep_handles=keep_handles, skip=skip, limit=limit)
        return wire.dumps((data, reasons, (self._steps, self._announcement, randomness.capture())))

    def stage(self, piece: bytes) -> None:
        self._staged.append(piece)

    def load(self, steps: int, announcement: str, seeded: dict[str, Any]) -> None:
        state, scope = self._state()
        pieces, self._staged = self._staged, []
        if pieces:
            state.load(scope, pieces)
        self._steps, self._announcement = steps, announcement
        randomness.restore(seeded)

    def finish_files(self, entries: list[tuple[bool, str, str | None, int, float]]) -> None:
        """Makes the links of a saved workspace, and sets modes and times. The host follows none."""
        for is_temporary, name, target, mode, modified in entries:
            path = os.path.join(os.environ.get("TMPDIR", "/tmp") if is_temporary else "", name)
            if target is not None:
                os.symlink(target, path)
                continue
            with contextlib.suppress(OSError):
                os.utime(path, (modified, modified))
                os.chmod(path, mode)

    def preview_output(self, chars: int = preview.PREVIEW_CHARS) -> bytes:
        """For an output that the host cannot show, or has found too large or too deep."""
        return wire.dumps(preview.opaque(self._output, chars))

    def finish(self) -> None:
        """Does what an interpreter does for its files when it exits."""
        atexit._run_exitfuncs()
        for each in gc.get_objects():
            if issubclass(type(each), io.IOBase):
                with contextlib.suppress(Exception):
                    each.flush()

    # Helpers.

    def _dispatch(self, request: bytes) -> Any:
        name, *arguments = wire.loads(request)
        return getattr(self, name)(*arguments)

    def _execute(self, number: int, source: str, rewritten: str, defines_code: bool) -> Any:
        namespace = self._namespace
        namespace.pop(OUTPUT, None)
        self._output = None
        # Each client counts for itself, and no two steps may share a name.
        self._steps = number = number if number > self._steps else self._steps + 1
        self._filename = filename = f"{STEP_FILE_PREFIX}{number}>"
        if self._announcement:
            sys.stderr.write(self._announcement)
            self._announcement = ""
        try:
            code = _compile(rewritten, filename)
        except _CompileError:
            _compile(source, filename)  # for positions in the code as it was written
            raise
        if defines_code:
            self._sources.add(filename, source, code)
        try:
            coroutine = eval(code, namespace)
            if code.co_flags & _CO_COROUTINE:
                self._await(coroutine)
        except BaseException as error:
            if isinstance(error, SystemExit) and error.code in (None, 0):
                return None
            sources.publish(filename, source)
            raise
        finally:
            output = namespace.pop(OUTPUT, None)
            namespace.pop(CANDIDATE, None)
            namespace |= self._tools
            if defines_code:
                self._sources.note_classes(filename, namespace)
            if "matplotlib" in sys.modules and not self.stopper.interrupted:
                self._displays.show_open_figures()
        return output

    def _state(self) -> tuple[Any, Any]:
        """Imported on first use, since most sandboxes are never saved."""
        state = importlib.import_module(".state", __package__)
        return state, state.Scope(
            self._namespace,
            self._sources,
            lambda name: self._tools.get(name) or self._proxy(name, None),
            self._policy.allows if self._policy else lambda _: True,
            self._workspace,
        )

    def _variable(self, name: str) -> Any:
        if name not in self._namespace:
            raise NameError(f"name {name!r} is not defined")
        return self._namespace[name]

    def _proxy(self, name: str, doc: str | None) -> Callable[..., Any]:
        return tools.proxy(name, doc, self._transport, self.stopper, lambda: self._value_limit)

    def _await(self, coroutine: Any) -> None:
        asyncio = importlib.import_module("asyncio")
        # One loop for all steps, so that tasks and queues outlive the step that made them.
        if self._event_loop is None or self._event_loop.is_closed():
            self._event_loop = asyncio.new_event_loop()
        loop, earlier = self._event_loop, asyncio.all_tasks(self._event_loop)
        try:
            loop.run_until_complete(coroutine)
        except BaseException:
            # Or a step that was cut short would go on inside a later one.
            for _ in range(_MAX_CANCEL_ROUNDS):
                tasks = asyncio.all_tasks(loop) - earlier
                for task in tasks:
                    task.cancel()
                    task.add_done_callback(lambda task: task.cancelled() or task.exception())
                loop.stop()
                with contextlib.suppress(SystemExit):
                    loop.run_forever()
                if not tasks:
                    break
            raise

    def _encode_output(self, output: Any, limit: int) -> bytes:
        self._output = output
        try:
            if type(output) in wire.CONTAINERS:
                wire.refuse_long_text(output, limit)
            return wire.dumps(output, limit, _OUTPUT_OBJECT_SIZE)
        except Exception:
            return self.preview_output()


def _compile(source: str, filename: str) -> CodeType:
    try:
        return compile(source, filename, "exec", _ALLOW_TOP_LEVEL_AWAIT, True)  # type: ignore[no-any-return]
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise _CompileError(error) from None
