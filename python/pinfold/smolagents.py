"""A drop-in executor for smolagents: `CodeAgent(..., executor=SandboxExecutor())`."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self, Unpack, cast

from smolagents import CodeAgent
from smolagents import local_python_executor as stock

from ._guard import Guard
from ._imports import requirements_for
from ._kernel.preview import opaque
from ._records import StepRecord
from ._sandbox import Path, Sandbox, configured_packages
from ._types import Display, InterpreterError, SandboxError, Settings

__all__ = ["SandboxExecutor", "sandboxed_agent"]

_LOGS_KEY = "_print_outputs"
# The agent shows the model 20,000 characters of a step's value, and keeps it for the whole run.
_DEFAULTS: Settings = {"dialect": "smolagents", "max_output_mb": 1}


class StepError(InterpreterError, stock.InterpreterError):  # type: ignore[misc]
    """Caught by handlers for either library's `InterpreterError`."""


class SandboxExecutor(stock.PythonExecutor):  # type: ignore[misc]
    """Runs a `CodeAgent`'s code in a Pinfold sandbox, and its tools on the host.

    The agent does not tell its executor which imports it has authorized, so give both the same
    list, or use `sandboxed_agent`. Authorized packages are installed. Other keywords are the
    sandbox's settings.
    """

    def __init__(
        self,
        additional_authorized_imports: Iterable[str] | None = None,
        *,
        additional_functions: Mapping[str, Callable[..., Any]] | None = None,
        max_print_outputs_length: int | None = None,
        guard: Guard | None = None,
        on_step: Callable[[StepRecord], object] | None = None,
        config: Path | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        if isinstance(additional_authorized_imports, str):
            raise TypeError("additional_authorized_imports is a list of names, not one string")
        imports = [
            *(additional_authorized_imports or ()),
            *(settings.get("authorized_imports") or ()),
        ]
        if max_print_outputs_length is not None:
            settings["max_log_chars"] = max_print_outputs_length
        roots = {name.partition(".")[0] for name in imports}
        self._modules = sorted(roots - {"*"} - sys.stdlib_module_names)
        self._settings: Settings = {**_DEFAULTS, **settings, "authorized_imports": imports}
        self._config, self._guard, self._on_step = config, guard, on_step
        self._functions = dict(additional_functions or {})
        self._tools: dict[str, Any] = {}
        self._sent: dict[str, Any] = {}
        self._children: list[SandboxExecutor] = []
        self._sandbox: Sandbox | None = None
        self.state = _State(self)
        """The sandbox's variables. Reading one fetches a copy, and writing one sends it."""
        self.displays: list[Display] = []
        """The figures and other rich output of the last step."""
        self._start()

    @property
    def sandbox(self) -> Sandbox:
        """The sandbox, for its files and packages. After `cleanup`, using it starts a new one."""
        return self._sandbox or self._start()

    def send_tools(self, tools: Mapping[str, Any]) -> None:
        for name, tool in tools.items():
            if isinstance(getattr(tool, "python_executor", None), stock.LocalPythonExecutor):
                warnings.warn(
                    f"the managed agent {name!r} runs its code on the host, outside any sandbox; "
                    "give it a SandboxExecutor of its own, or use `sandboxed_agent`",
                    stacklevel=2,
                )
        self._tools = dict(tools)
        self.sandbox.send_tools({**self._functions, **self._tools})

    def send_variables(self, variables: Mapping[str, Any]) -> None:
        # The agent sends all its arguments before every run, not only the new ones.
        again = {k: v for k, v in variables.items() if k in self._sent and self._sent[k] is v}
        self.sandbox._resend_variables(again)
        self.sandbox.send_variables({k: v for k, v in variables.items() if k not in again})
        self._sent.update(variables)

    def __call__(self, code_action: str) -> Any:
        self.state.logs, self.displays = "", []
        try:
            step = self.sandbox.run(code_action)
        except InterpreterError as error:
            self.state.logs, self.displays = error.logs, error.displays
            raise StepError(str(error), **vars(error)) from None
        self.state.logs, self.displays = step.logs, step.displays
        output = step.output if step.is_final_answer else _printable(step.output)
        return stock.CodeOutput(output=output, logs=step.logs, is_final_answer=step.is_final_answer)

    def cancel(self) -> None:
        """Stops the running step, from any thread. `agent.interrupt()` does not reach it."""
        for executor in self._children:
            executor.cancel()
        if self._sandbox is not None:
            self._sandbox.cancel()

    def reset(self) -> None:
        """Forgets all variables and files, which `agent.run(reset=True)` does not."""
        self.cleanup()

    def cleanup(self) -> None:
        for executor in self._children:
            executor.cleanup()
        if self._sandbox is not None:
            self._sandbox.cleanup()
            self._sandbox = None
            self._sent.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.cleanup()

    def _start(self) -> Sandbox:
        tools = {**self._functions, **self._tools}
        settings = self._settings.copy()
        if self._modules:
            # The file and the environment can name packages too.
            packages = configured_packages(self._config, settings)
            settings["packages"] = packages + requirements_for(self._modules, packages)
        sandbox = Sandbox(
            tools=tools, guard=self._guard, on_step=self._on_step, config=self._config, **settings
        )
        if self._modules and (missing := sandbox._missing_modules(self._modules)):
            sandbox.cleanup()
            raise SandboxError(
                f"Non-installed authorized modules: {', '.join(missing)}. Name the distributions "
                "that provide them in `packages`, or remove them from the authorized imports"
            )
        self._sandbox = sandbox
        return sandbox


class _State(MutableMapping[str, Any]):
    """The agent reads the last step's prints here, even when the sandbox has failed."""

    def __init__(self, executor: SandboxExecutor) -> None:
        # Without a cycle, an executor that is dropped cleans up at once.
        self._executor = cast("SandboxExecutor", weakref.proxy(executor))
        self.logs = ""

    def __getitem__(self, name: str) -> Any:
        if name == _LOGS_KEY:
            return self.logs
        try:
            return self._executor.sandbox.get_variable(name)
        except InterpreterError as error:
            if error.type_name == "NameError" or not name.isidentifier():
                raise KeyError(name) from None
        # Not data, so it can only be described.
        return self._executor.sandbox.run(name).output

    def __setitem__(self, name: str, value: Any) -> None:
        if name == _LOGS_KEY:
            self.logs = str(value)
        else:
            self._executor.sandbox.send_variables({name: value})

    def __delitem__(self, name: str) -> None:
        try:
            self._executor.sandbox.delete_variable(name)
        except InterpreterError:
            raise KeyError(name) from None

    def __contains__(self, name: object) -> bool:
        return name == _LOGS_KEY or name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter(["__name__", _LOGS_KEY, *self._executor.sandbox.variable_names()])

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _printable(output: Any) -> Any:
    """The agent calls `str` on a step's value where an exception would end the whole run."""
    try:
        str(output)
    except Exception:
        return opaque(output)
    return output


def sandboxed_agent(
    tools: list[Any],
    model: Any,
    additional_authorized_imports: Iterable[str] | None = None,
    *,
    sandbox: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """A `CodeAgent` and its executor, from one list of imports.

    `sandbox` holds the executor's keywords, and `options` the agent's. Each managed code agent
    that would run on the host gets a sandbox too, with the imports that it has authorized.
    """
    imports = list(additional_authorized_imports or ())
    settings = {
        "max_print_outputs_length": options.get("max_print_outputs_length"),
        **(sandbox or {}),
    }
    executor = SandboxExecutor(imports, **settings)
    agent = CodeAgent(
        tools, model, additional_authorized_imports=imports, executor=executor, **options
    )
    executor._children += _sandbox_managed_agents(agent, settings, set())
    return agent


def _sandbox_managed_agents(
    agent: Any, settings: Mapping[str, Any], seen: set[int]
) -> Iterator[SandboxExecutor]:
    for managed in agent.managed_agents.values():
        if id(managed) in seen:
            continue
        seen.add(id(managed))
        replaced = getattr(managed, "python_executor", None)
        if isinstance(replaced, stock.LocalPythonExecutor):
            own = {**settings, "additional_functions": replaced.additional_functions}
            managed.python_executor = SandboxExecutor(managed.additional_authorized_imports, **own)
            yield managed.python_executor
        yield from _sandbox_managed_agents(managed, settings, seen)
