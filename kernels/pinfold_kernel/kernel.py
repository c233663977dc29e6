"""Owns a sandbox's namespace and answers the host's requests."""

import atexit
import builtins
import contextlib
import gc
import importlib
import importlib.util
import io
import linecache
import math
import os
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from . import failure, packages, preview, tools, wire
from .displays import Displays
from .policy import Policy
from .protocol import CALL_METHOD, CANDIDATE, DONE, FAILED, FINAL_ANSWER, OUTPUT, UNLESS_STOPPING, Transport
from .stop import STEP_FILE_PREFIX, Stopper
from .streams import Streams, no_input

_ALLOW_TOP_LEVEL_AWAIT = 0x2000
_CO_COROUTINE = 0x80
_NONE = wire.dumps(None, 16)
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
        self._value_limit = self._text_limit = sys.maxsize
        self._filename = self._spent_source = ""
        self._output: Any = None
        self._event_loop: Any = None
        self._given: dict[str, Any] | None = None
        self._libraries = _find_libraries()

        sys.modules["__main__"] = main = ModuleType("__main__")
        sys.argv = [""]
        sys.dont_write_bytecode = True
        self._namespace = vars(main)
        self._namespace["__builtins__"] = builtins
        final_answer = self._proxy("final_answer", "Ends the task with this answer.")
        vars(builtins).update(
            {OUTPUT: None, FINAL_ANSWER: final_answer, UNLESS_STOPPING: self.stopper.unless_stopping},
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
            name, *arguments = wire.loads(request)
            return DONE, getattr(self, name)(*arguments) or _NONE
        except _CompileError as error:
            report = failure.of_compile(error.args[0])
        except BaseException as error:
            self.stopper.reset()
            report = failure.of_run(error, self._filename, self._text_limit)
        finally:
            self.stopper.reset()
            self._streams.restore()
        return FAILED, wire.dumps(tuple(report), sys.maxsize)

    # Requests.

    def configure(
        self,
        value_limit: int,
        text_limit: int,
        env: dict[str, str],
        policy: tuple[list[str], list[str]] | None,
        smolagents: bool,
        allow_pickle: bool,
    ) -> bytes:
        self._value_limit, self._text_limit = value_limit, text_limit
        wire.allow_pickle(allow_pickle)
        if env:
            os.environ.update(env)
        if policy is not None:
            self._namespace["__builtins__"] = Policy(*policy).builtins()
        if smolagents:
            self._namespace.update(_MATH_FUNCTIONS)
            self._given = {}
        # A kernel starts as a copy of another, whose generators must not be shared.
        if random := sys.modules.get("random"):
            random.seed(int.from_bytes(os.urandom(16)))
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        return self._libraries

    def add_packages(self, folder: str) -> bytes:
        """Puts a folder of packages ahead of all others, but after the standard library."""
        packages.add_folder(folder)
        self._libraries = _find_libraries()
        return self._libraries

    def missing_modules(self, names: list[str]) -> bytes:
        return wire.dumps([name for name in names if not packages.has(name)], self._value_limit)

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

    def get_variable(self, name: str) -> bytes:
        return wire.dumps(self._variable(name), self._value_limit)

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
        return wire.dumps(names, self._value_limit)

    def decode_source(self, script: bytes) -> bytes:
        lines = b"\n".join(script.splitlines())
        try:
            return wire.dumps(importlib.util.decode_source(lines), self._value_limit)
        except (SyntaxError, UnicodeError, LookupError) as error:
            advice = "save the file as UTF-8, or name its encoding in a `# coding:` line"
            raise _CompileError(SyntaxError(f"{error}; {advice}")) from None

    def check(self, source: str) -> None:
        _compile(source, "<step>")

    def run(
        self, number: int, source: str, rewritten: str, defines_code: bool, output_limit: int
    ) -> bytes | None:
        self._output = None
        self._namespace.pop(OUTPUT, None)
        self._filename = filename = f"{STEP_FILE_PREFIX}{number}>"
        try:
            code = _compile(rewritten, filename)
        except _CompileError:
            _compile(source, filename)  # for positions in the code as it was written
            raise
        # Tracebacks and `inspect` need the source for as long as any of its code can run.
        linecache.cache.pop(self._spent_source, None)
        self._spent_source = "" if defines_code else filename
        linecache.cache[filename] = (len(source), None, io.StringIO(source).readlines(), filename)
        try:
            self._execute(code)
        except SystemExit as error:
            if error.code not in (None, 0):
                raise
            return None
        finally:
            output = self._namespace.pop(OUTPUT, None)
            self._namespace.pop(CANDIDATE, None)
            self._namespace.update(self._tools)
            self._show_figures()
        return None if output is None else self._encode_output(output, output_limit)

    def preview_output(self) -> bytes:
        """For an output that the host, once it had expanded it, found too large or too deep."""
        return wire.dumps(preview.opaque(self._output), sys.maxsize)

    def finish(self) -> None:
        """Does what an interpreter does for its files when it exits."""
        atexit._run_exitfuncs()
        for each in gc.get_objects():
            if issubclass(type(each), io.IOBase):
                with contextlib.suppress(Exception):
                    each.flush()

    # Helpers.

    def _variable(self, name: str) -> Any:
        if name not in self._namespace:
            raise NameError(f"name {name!r} is not defined")
        return self._namespace[name]

    def _show_figures(self) -> None:
        if not self.stopper.interrupted:
            try:
                self._displays.show_open_figures()
            except Exception as error:  # the step's own outcome matters more
                print(f"A figure could not be drawn: {error}", file=sys.stderr)

    def _proxy(self, name: str, doc: str | None) -> Callable[..., Any]:
        return tools.proxy(name, doc, self._transport, self.stopper, lambda: self._value_limit)

    def _execute(self, code: CodeType) -> None:
        coroutine = eval(code, self._namespace)
        if code.co_flags & _CO_COROUTINE:
            # One loop for all steps, so that tasks and queues outlive the step that made them.
            if self._event_loop is None or self._event_loop.is_closed():
                self._event_loop = importlib.import_module("asyncio").new_event_loop()
            self._event_loop.run_until_complete(coroutine)

    def _encode_output(self, output: Any, limit: int) -> bytes:
        self._output = output
        try:
            wire.refuse_long_text(output, limit)
            return wire.dumps(output, limit)
        except Exception:
            return self.preview_output()


def _find_libraries() -> bytes:
    """Tells the host which third-party values it can send."""
    return wire.dumps([name for name in ("numpy", "pandas", "PIL") if packages.has(name)], 1 << 10)


def _compile(source: str, filename: str) -> CodeType:
    try:
        return compile(source, filename, "exec", _ALLOW_TOP_LEVEL_AWAIT, True)  # type: ignore[no-any-return]
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise _CompileError(error) from None
