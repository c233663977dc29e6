"""The real smolagents, driven by a scripted model."""

import sqlite3
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pydantic
import pytest
from mcp import StdioServerParameters
from PIL import Image
from smolagents import (
    AgentImage,
    ChatMessage,
    CodeAgent,
    FinalAnswerTool,
    LocalPythonExecutor,
    MCPClient,
    Model,
    tool,
)

from pinfold import Opaque, SandboxError
from pinfold.smolagents import SandboxExecutor, sandboxed_agent


class Scripted(Model):
    def __init__(self, *steps):
        super().__init__()
        self.steps = list(steps)

    def generate(self, messages, **_options):
        return ChatMessage(role="assistant", content=f"<code>\n{self.steps.pop(0)}\n</code>")


@pytest.fixture
def executor(backend):
    with SandboxExecutor(["fractions"], backend=backend, timeout=2) as started:
        yield started


def agent_for(executor, *steps, tools=(), **options):
    return CodeAgent(
        list(tools), Scripted(*steps), executor=executor, verbosity_level=-1, **options
    )


def transcript(agent):
    return [(step.observations, step.error and str(step.error)) for step in agent.memory.steps[1:]]


@tool
def lookup(city: str) -> dict:
    """Looks a city up.

    Args:
        city: its name
    """
    return {"Oslo": {"people": 709_000}}[city]


def test_the_model_sees_what_it_would_on_the_stock_executor(executor):
    steps = [
        "print('hi')\nfacts = lookup('Oslo')",
        "a, b = 1, floor(log(exp(2.5)))",
        "a += 4;",
        "if a > 1:\n    c = a * 2\n    print(c)",
        "for i in range(3):\n    d = i",
        "while a: a -= 1",
        "print('before')\n1 / 0",
        "final_answer({'answer': facts['people'] + offset})",
    ]
    runs = []
    for each in (executor, LocalPythonExecutor([])):
        agent = agent_for(each, *steps, tools=[lookup])
        runs.append((agent.run("task", additional_args={"offset": 1}), transcript(agent)))
    assert runs[0] == runs[1] and runs[0][0] == 709_001


def test_accidents_cost_one_step_each(executor):
    steps = [
        "keep = 7",
        "import os",
        "lookup = 1",
        "print('x')\nwhile True: pass",
        "def f(:",
        "x = 10**5000",
    ]
    agent = agent_for(executor, *steps, "final_answer(keep)", tools=[lookup])
    assert agent.run("task", return_full_result=True).output == 7
    _, unlisted, rebound, timeout, syntax, huge, _ = transcript(agent)
    assert "Import of os is not allowed" in unlisted[1]
    assert "would erase the existing tool" in rebound[1]
    assert (
        timeout[0] == "Execution logs:\nx\n" and "maximum execution time of 2 seconds" in timeout[1]
    )
    assert syntax[0] is None and syntax[1].startswith("Code parsing failed on line 1")
    assert huge[1] is None


def test_a_huge_assignment_is_not_copied_out(executor):
    assert isinstance(executor("rows = list(range(10**6))").output, Opaque)


def test_a_dead_sandbox_comes_back_with_its_tools_and_arguments():
    steps = ["mine = 1\nimport os; os.abort()", "final_answer([given, lookup('Oslo')])"]
    with agent_for(SandboxExecutor(["os"], backend="local"), *steps, tools=[lookup]) as agent:
        assert agent.run("task", additional_args={"given": 2}) == [2, {"people": 709_000}]
        assert "earlier steps are lost" in transcript(agent)[0][1]


def test_preloading_and_state(executor):
    executor("from fractions import *")

    def between_steps(_step, agent):
        agent.python_executor.state["doubled"] = agent.python_executor.state["half"] * 2

    steps = ["def f(): pass\nhalf = Fraction(1, 2)\nlazy = iter([])", "final_answer(int(doubled))"]
    assert agent_for(executor, *steps, step_callbacks=[between_steps]).run("task") == 1
    assert executor.state["__name__"] == "__main__" and "f" not in executor.state
    assert (
        isinstance(dict(executor.state)["lazy"], Opaque) and executor.state.get("missing") is None
    )
    del executor.state["half"]
    assert "half" not in executor.state


def test_a_second_run_keeps_edits_and_undoes_assignments(executor):
    items, read = [1], "final_answer([items, n])"
    agent = agent_for(executor, "items.append(9); n = 5; final_answer(0)", read, read, read)
    agent.run("first", additional_args={"items": items, "n": 1})
    assert agent.run("second") == [[1, 9], 1]
    items.append(2)
    assert agent.run("third") == [[1, 2], 1]
    executor("items.clear()")
    executor.reset()
    assert agent.run("fourth") == [[1, 2], 1]


class Verdict(pydantic.BaseModel):
    amount: int
    unit: str


class Judge(FinalAnswerTool):
    inputs = {  # noqa: RUF012
        "amount": {"type": "integer", "description": "how many"},
        "unit": {"type": "string", "description": "of what"},
    }

    def forward(self, amount, unit):
        return Verdict(amount=amount, unit=unit)


def test_a_custom_final_answer_and_its_checks(executor):
    steps = [
        "n = 1; final_answer(n)",
        "final_answer(n, 'kg')",
        "try: final_answer(n + 1, unit='kg')\nexcept: final_answer(0, '')",
    ]
    checks = [lambda answer, *_, **__: answer.amount > 1]
    agent = agent_for(executor, *steps, tools=[Judge()], final_answer_checks=checks)
    assert agent.run("task") == Verdict(amount=2, unit="kg")
    assert "TypeError" in transcript(agent)[0][1]


def test_live_objects_flow_between_tools_on_the_callers_thread(backend):
    connection = sqlite3.connect(":memory:")
    functions = {"cursor": lambda db: db.execute("select 7"), "first": next, "nap": time.sleep}
    executor = SandboxExecutor(backend=backend, additional_functions=functions, timeout=0.5)
    with agent_for(
        executor, "nap(0.7); first(lambda: 0)", "final_answer(first(cursor(db)))"
    ) as agent:
        assert agent.run("task", additional_args={"db": connection}) == (7,)
        assert "code cannot leave the sandbox" in transcript(agent)[0][1]
    connection.close()


def test_mcp_tools(executor):
    server = StdioServerParameters(
        command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))]
    )
    with MCPClient(server, structured_output=False) as tools:
        assert (
            agent_for(executor, "final_answer(shout(text='hi'))", tools=tools).run("task") == "HI"
        )


def helper(*steps, **options):
    return CodeAgent(
        [], Scripted(*steps), name="helper", description="Helps.", verbosity_level=-1, **options
    )


def test_the_helper_sandboxes_managed_agents_too():
    managed = helper(
        "import sys; final_answer([sys.platform, n])", additional_authorized_imports=["sys"]
    )
    model = Scripted("import json; final_answer(helper(task='look', additional_args={'n': 3}))")
    with sandboxed_agent(
        [], model, ["json"], managed_agents=[managed], verbosity_level=-1
    ) as agent:
        assert "['wasi', 3]" in agent.run("task")
        assert "json" in agent.authorized_imports


def test_a_managed_agent_on_the_host_is_warned_of_and_a_shared_executor_refused(executor):
    with pytest.warns(UserWarning, match="outside any sandbox"):
        agent_for(executor, "final_answer(1)", managed_agents=[helper()]).run("task")
    sharing = agent_for(
        executor, "helper(task='x')", "final_answer(1)", managed_agents=[helper(executor=executor)]
    )
    assert sharing.run("task") == 1
    assert "a sandbox of its own" in transcript(sharing)[0][1]


def test_cancel_and_use_after_cleanup(executor):
    with agent_for(executor, "while True: pass", "final_answer(1)", "final_answer(2)") as agent:
        threading.Timer(0.5, executor.cancel).start()
        assert agent.run("task") == 1
        assert "cancelled" in transcript(agent)[0][1]
    assert agent.run("again") == 2


def test_an_unknown_import_is_never_guessed_at():
    with pytest.raises(
        SandboxError, match=r"Non-installed authorized modules: helpers\..*`packages`"
    ):
        SandboxExecutor(["helpers.*"])


def test_an_agent_charts_a_frame_and_a_csv_file():
    executor = SandboxExecutor(["pandas", "matplotlib.*"])
    executor.sandbox.write_file("prices.csv", "item,price\nnut,2\nbolt,3\n")
    steps = [
        "import pandas as pd\nsales = orders.merge(pd.read_csv('prices.csv'))\n(sales.qty * sales.price).sum()",
        "import matplotlib.pyplot as plt\nfig, ax = plt.subplots()",
        "ax.bar(sales['item'], sales.qty, color='red'); ax.imshow(logo)\nfinal_answer(fig)",
    ]
    arguments = {
        "orders": pd.DataFrame({"item": ["nut", "bolt"], "qty": [5, 1]}),
        "logo": AgentImage(Image.new("L", (1, 1))),
    }
    with agent_for(
        executor, *steps, additional_authorized_imports=["pandas", "matplotlib.*"]
    ) as agent:
        chart = agent.run("task", additional_args=arguments)
        assert transcript(agent)[0] == ("Execution logs:\nLast output from code snippet:\n13", None)
        assert executor.sandbox.run("pd.__version__").output == pd.__version__
    assert isinstance(chart, AgentImage)
    assert (255, 0, 0, 255) in {color for _, color in chart.to_raw().getcolors(1 << 20)}


def test_one_agent_gives_one_answer_on_all_five_backends(any_backend, tmp_path):
    (config := tmp_path / "pinfold.toml").write_text(f"backend = '{any_backend}'")
    steps = [
        "import statistics\nfacts = lookup(city)\nprint(sorted(facts))\nfacts['mayor']",
        "def twice(n):\n    return 2 * n\ntwice(statistics.mean([20, 22]))",
        "final_answer({'answer': twice(21), 'pair': (city, b'\\x00')})",
    ]
    with SandboxExecutor(config=config) as executor:
        agent = agent_for(executor, *steps, tools=[lookup])
        answer = agent.run("task", additional_args={"city": "Oslo"})
        assert (executor.sandbox.backend, answer) == (
            any_backend,
            {"answer": 42, "pair": ("Oslo", b"\0")},
        )
        (_, error), (observation, _), _ = transcript(agent)
        assert error == "Code execution failed at line 'facts['mayor']' due to: KeyError: 'mayor'"
        assert observation.endswith("Last output from code snippet:\n42")
