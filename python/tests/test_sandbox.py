"""`Sandbox`: threads, signals, forks and tools."""

import asyncio
import contextvars
import gc
import multiprocessing
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold import InterpreterError, Sandbox, SandboxError


@pytest.mark.parametrize(
    "command", [[Path(sys.executable).with_name("pinfold")], [sys.executable, "-m", "pinfold"]]
)
def test_the_wheel_installs_the_command(command):
    assert subprocess.check_output([*command, "run", "-c", "6 * 7"]) == b"42\n"


def test_an_error_has_its_details_and_can_be_pickled(sandbox):
    with pytest.raises(ValueError, match="Code execution failed at line") as caught:
        sandbox.run("print('a')\n[][0]")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.kind, error.state, error.type_name, error.logs) == (
        "exception",
        "kept",
        "IndexError",
        "a\n",
    )
    assert error.traceback.endswith("IndexError: list index out of range")


def test_settings_are_checked(tmp_path, monkeypatch):
    with pytest.raises(SandboxError, match="did you mean `timeout`"):
        Sandbox(timeot=3)
    (config := tmp_path / "pinfold.toml").write_text("max_log_chars = 2\ntimeout = inf")
    monkeypatch.setenv("PINFOLD_BACKEND", "local")
    with Sandbox(config=config, mounts=[tmp_path], wall_timeout=float("inf")) as sandbox:
        assert sandbox.backend == "local"
        assert "truncated" in sandbox.run("print('long')").logs


def test_files_work_during_a_step(backend):
    def copy():
        sandbox.write_file("out.txt", sandbox.read_file("in.txt").decode().upper())

    with Sandbox(backend=backend, tools={"copy": copy}) as sandbox:
        code = "open('in.txt', 'w').write('é'); copy(); open('out.txt').read()"
        assert sandbox.run(code).output == "É"
        assert sandbox.list_files() == ["in.txt", "out.txt"]
        with pytest.raises(FileNotFoundError):
            sandbox.read_file("missing")


def test_output_streams_and_another_thread_can_cancel(sandbox):
    seen = []

    def on_output(stream, text):
        seen.append((stream, text))
        threading.Thread(target=sandbox.cancel).start()

    with pytest.raises(InterpreterError, match="cancelled"):
        sandbox.run("print(end='tick')\nwhile True: pass", on_output=on_output)
    assert seen == [("stdout", "tick")]


def test_the_gil_is_released_while_the_guest_runs(sandbox):
    # The step ends only if another thread gets to run.
    threading.Timer(0.1, sandbox.write_file, ["go", ""]).start()
    assert sandbox.run("import os\nwhile not os.path.exists('go'): pass\n'done'").output == "done"


@pytest.mark.parametrize(
    "code", ["while True: pass", "time.sleep(60)", "while True: print(1)", "wait()"]
)
def test_ctrl_c_stops_the_step_and_not_the_sandbox(backend, code):
    with Sandbox(backend=backend, tools={"wait": threading.Event().wait}) as sandbox:
        sandbox.run("import time; keep = 1")
        main = threading.main_thread().ident
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.pthread_kill, [main, signal.SIGINT]).start()
            sandbox.run(code)
        step = sandbox.run("keep")
        assert (step.output, step.logs) == (1, "")


def test_tools_run_on_the_callers_thread_in_its_context(backend):
    user, database = contextvars.ContextVar("user"), sqlite3.connect(":memory:")

    async def later():
        await asyncio.sleep(0)
        return user.get()

    tools = {
        "query": lambda: database.execute("select ?", [user.get()]).fetchone()[0],
        "later": later,
    }
    with Sandbox(backend=backend, tools=tools) as sandbox:
        user.set("caller")
        assert sandbox.run("query(), later()").output == ("caller", "caller")

        async def in_a_notebook():
            return sandbox.run("later()").output

        assert asyncio.run(in_a_notebook()) == "caller"
    database.close()


def test_calls_from_the_sandboxs_threads_overlap():
    # Each call returns only once all four have begun.
    barrier = threading.Barrier(4, timeout=20)
    with Sandbox(backend="local", tools={"meet": lambda _: barrier.wait()}) as sandbox:
        code = "from concurrent.futures import ThreadPoolExecutor as Pool\nsorted(Pool(4).map(meet, range(4)))"
        assert sandbox.run(code).output == [0, 1, 2, 3]


def test_threads_can_share_a_sandbox(sandbox):
    with ThreadPoolExecutor(8) as pool:
        sums = pool.map(lambda n: sandbox.run(f"add({n}, add(1, 1))").output, range(200))
        assert list(sums) == [n + 2 for n in range(200)]


def test_a_tool_cannot_reenter_its_sandbox_but_can_use_another(backend):
    def in_a_thread():
        with ThreadPoolExecutor() as pool:
            return pool.submit(sandbox.run, "1").result()

    with Sandbox() as other:
        tools = {
            "same": lambda: sandbox.run("1"),
            "threaded": in_a_thread,
            "other": lambda: other.run("7").output,
        }
        with Sandbox(backend=backend, tools=tools) as sandbox:
            for code in ("same()", "threaded()"):
                with pytest.raises(
                    InterpreterError, match="a tool cannot use the sandbox that called it"
                ):
                    sandbox.run(code)
            assert sandbox.run("other()").output == 7


class QuotaError(LookupError):
    pass


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "No such file", "x"),
        QuotaError("over", 3),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    ],
    ids=repr,
)
def test_a_tools_exception_keeps_its_type_and_text(sandbox, error):
    def tool():
        raise error

    sandbox.send_tools({"tool": tool})
    builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins").__name__
    code = f"try: tool()\nexcept {builtin} as e: seen = type(e).__name__, str(e), type(e) is {builtin}\nseen"
    assert sandbox.run(code).output == (
        type(error).__name__,
        str(error),
        type(error) is not QuotaError,
    )


def _in_a_fork(backend, inherited):
    with pytest.raises(SandboxError, match="belongs to the parent"):
        inherited.run("1")
    inherited.cleanup()
    gc.collect()
    with Sandbox(backend=backend, timeout=3) as sandbox:
        sandbox.run("open('file', 'w'); keep = 1")
        with pytest.raises(InterpreterError, match="maximum execution time"):
            sandbox.run("while True: pass")
        assert sandbox.run("keep").output == 1


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_it_works_after_a_fork_and_the_parent_is_untouched(backend, sandbox):
    sandbox.run("open('file', 'w').write('mine')")
    child = multiprocessing.get_context("fork").Process(target=_in_a_fork, args=(backend, sandbox))
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert sandbox.run("open('file').read()").output == "mine"


def test_a_dropped_sandbox_cleans_up():
    sandbox = Sandbox(backend="local")
    workspace = sandbox.run("import os; os.getcwd()").output
    assert os.path.isdir(workspace)
    del sandbox
    assert not os.path.exists(workspace)


def test_a_sandbox_whose_tools_hold_its_owner_is_collected():
    class Agent:
        def __init__(self):
            self.sandbox = Sandbox(tools={"me": self.me}, guard=self.nothing, on_step=self.nothing)

        def me(self):
            return self

        def nothing(self, *_):
            pass

    agent = Agent()
    gc.collect()
    assert agent.sandbox.run("final_answer(me())").output is agent
    agent = weakref.ref(agent)
    gc.collect()
    assert agent() is None


def in_own_process(program):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    command = [sys.executable, "-c", f"{no_core}\n{program}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("before", ["", "toggle()"])
def test_a_guests_crash_is_caught_whoever_has_taken_the_signals(before):
    ended = in_own_process(f"""
import faulthandler, pinfold
def toggle():
    (faulthandler.disable if faulthandler.is_enabled() else faulthandler.enable)()
{before}
sandbox = pinfold.Sandbox(backend="wasm", tools=dict(toggle=toggle))
sandbox.run("import os; kept = 1")
toggle()
for code in ("os.abort()", "toggle(); os.abort()", "toggle(); os.abort()"):
    try:
        sandbox.run(code)
    except pinfold.InterpreterError as error:
        print(error.state, sandbox.run("kept").output)
""")
    assert (ended.returncode, ended.stdout) == (0, "rolled_back 1\n" * 3)


def test_the_hosts_own_crash_goes_to_whoever_has_taken_the_signals():
    ended = in_own_process("""
import ctypes, faulthandler, pinfold, threading, time
sandbox = pinfold.Sandbox(backend="wasm")
faulthandler.enable()
assert sandbox.run("1").output == 1
# It crashes while another thread's guest is running.
running = threading.Event()
code = "print(end='x'); sum(range(10**9))"
options = dict(on_output=lambda *_: running.set())
threading.Thread(target=sandbox.run, args=[code], kwargs=options).start()
running.wait()
time.sleep(0.05)
ctypes.string_at(0)
""")
    assert (ended.returncode, "in string_at" in ended.stderr) == (-signal.SIGSEGV, True)
