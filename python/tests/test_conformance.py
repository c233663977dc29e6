"""The cases in `tests/cases`, through the Python package."""

import json
import tomllib
from pathlib import Path

import pytest
from conftest import TOOLS

from pinfold import InterpreterError, Opaque, Sandbox

CASES = Path(__file__).parents[2] / "tests" / "cases"

# A container for each case would take ten minutes, and show nothing more about the binding.
pytestmark = pytest.mark.parametrize("backend", ["wasm", "local"])


def load(pattern, key):
    entries = [
        entry
        for path in sorted(CASES.glob(pattern))
        for entry in tomllib.loads(path.read_text())[key]
    ]
    assert entries
    return [pytest.param(entry, id=entry["name"]) for entry in entries]


@pytest.mark.parametrize("case", load("steps/*.toml", "case"))
def test_case(backend, case):
    if "min_python" in case:
        with Sandbox(backend=backend) as sandbox:
            if sandbox.run("import sys; sys.version_info.minor").output < case["min_python"]:
                pytest.skip(f"needs Python 3.{case['min_python']}")
    for imports in [case.get("imports", [])] + [None] * (not case.get("restricted_only")):
        with Sandbox(backend=backend, tools=TOOLS, authorized_imports=imports) as sandbox:
            sandbox.send_variables(json.loads(case.get("variables", "{}")))
            for step in case["step"]:
                expected = {"logs": "", "final": False, "error": None, **step}
                seen = observe(sandbox, expected.pop("code"))
                assert {key: seen.get(key) for key in expected} == expected


def observe(sandbox, code):
    try:
        step = sandbox.run(code)
    except InterpreterError as error:
        assert error.state == "kept"
        return {**vars(error), "error": error.type_name, "message": str(error), "final": False}
    opaque = step.output.text if isinstance(step.output, Opaque) else None
    return {
        "logs": step.logs,
        "final": step.is_final_answer,
        "output": repr(step.output),
        "opaque": opaque,
    }


@pytest.mark.parametrize("accident", load("accidents.toml", "accident"))
def test_accident(backend, accident):
    code = accident.get("code") or "".join(piece * times for piece, times in accident["repeat"])
    timeout = 1 if accident["expect"] == "timeout" else 10
    with Sandbox(
        backend=backend, tools=TOOLS, timeout=timeout, memory_mb=256, max_tool_calls=100
    ) as sandbox:
        sandbox.run("keep = [1, 2, 3]")
        try:
            outcome, state = "ok", sandbox.run(code).state
        except InterpreterError as error:
            outcome, state = error.kind, error.state
        assert outcome == accident["expect"]

        after = observe(sandbox, "print(sum(keep))")
        if state == "lost":
            assert accident.get("may_lose_state") and backend != "wasm"
            assert after["error"] == "NameError"
        else:
            assert after["logs"] == "6\n"
