"""The record of steps."""

import contextlib
import json
import subprocess

from conftest import TOOLS
from daemons import PROGRAMS
from e2b_code_interpreter import Sandbox as E2bSandbox

from pinfold import InterpreterError, Sandbox

STEPS = [
    "x = add(1, b=2)\nprint('x is', x)\n[x]",
    "y = 4\nfail('no')\nz = 5",
    "1 +",
    "x = 0\nwhile True: pass",
    "final_answer(x + y)",
]


def run_all(**options):
    with Sandbox(tools=TOOLS, timeout=0.2, **options) as sandbox:
        for step in STEPS:
            with contextlib.suppress(InterpreterError):
                sandbox.run(step)
    return sandbox.history


def test_each_step_is_recorded_and_reported():
    reported = []
    history = run_all(on_step=reported.append)
    assert (
        [(step.number, step.code) for step in history]
        == [(each.number, each.code) for each in reported]
        == list(enumerate(STEPS, 1))
    )
    assert [step.error.kind if step.error else step.outcome for step in history] == [
        "ok",
        "exception",
        "syntax",
        "timeout",
        "final_answer",
    ]
    first, (call,) = history[0], history[0].tool_calls
    assert (first.logs, first.output, history[-1].output, history[3].duration >= 0.2) == (
        "x is 3\n",
        [3],
        7,
        True,
    )
    assert (call.tool, call.arguments, call.outcome, call.result) == (
        "add",
        {"a": 1, "b": 2},
        "returned",
        3,
    )
    assert history[1:2][0].tool_calls[0].result == "ValueError: no"
    assert [step["tools"] for step in json.loads(history.to_json(brief=True))["steps"]] == [
        ["add"],
        ["fail"],
        [],
        [],
        ["final_answer"],
    ]
    history.reset()
    assert list(history) == []


def test_the_script_has_what_took_effect():
    script = run_all().script()
    assert "y = 4\n# Failed (ValueError):\n# fail('no')\n# z = 5" in script
    with Sandbox(tools=TOOLS) as sandbox:
        assert sandbox.run(script).output == 7


def test_it_is_bounded():
    with Sandbox(tools=TOOLS, history_mb=1) as sandbox:
        for _ in range(100):
            sandbox.run("print('x' * 40_000); echo('y' * 1_000_000); list(range(10_000))")
        history = sandbox.history
        assert (len(history) + history.dropped, history[-1].number) == (100, 100)
        assert 500_000 < len(history.to_json()) < 1 << 20
        assert history[-1].output == "<a collection of 10000 items>"


def test_replay(tmp_path):
    run_all().save(tmp_path / "history.json")
    shown = subprocess.check_output(
        [PROGRAMS / "pinfold", "replay", tmp_path / "history.json"], text=True
    )
    for line in [
        "tool | add(a=1, b=2) -> 3",
        "stdout | x is 3",
        "Step 4: failed (timeout)",
        "value | 7",
        "raised ValueError: no",
    ]:
        assert line in shown
    (tmp_path / "other.json").write_text("[]")
    assert subprocess.run([PROGRAMS / "pinfold", "replay", tmp_path / "other.json"]).returncode == 2


def test_the_daemon_keeps_its_cells(daemon):
    with E2bSandbox.create(**daemon.sdk()) as sandbox:
        sandbox.run_code("print(1)")
        (step,) = daemon.http().get(f"/sandboxes/{sandbox.sandbox_id}/history").json()["steps"]
    assert (step["code"], step["logs"]) == ("print(1)", "1\n")


def test_it_has_the_answer_that_the_caller_got_and_its_newest_step():
    answer = {"sum": 3, "made by": Exception("the tool")}
    with Sandbox(
        tools={"final_answer": lambda a, b: answer}, history_mb=1, max_source_mb=4
    ) as sandbox:
        assert sandbox.run("final_answer(1, 2)").output is answer
        assert sandbox.history[-1].output == {"sum": 3, "made by": "the tool"}
        sandbox.run("#" * 2**21)
        assert [step.number for step in sandbox.history] == [2]
