"""Rules and guards on tool calls."""

import asyncio
import functools

import agentltl as ltl
import pytest
from smolagents import tool
from test_smolagents import agent_for, transcript

from pinfold import AsyncSandbox, Block, InterpreterError, Note, Sandbox, SandboxError, Stop, expose
from pinfold.agentltl import EnforcerGuard
from pinfold.smolagents import SandboxExecutor


class Bank:
    def __init__(self):
        self.ran = []
        self.tools = {"login": self.login, "pay": self.pay, "wipe": lambda: self.ran.append("wipe")}

    def login(self, password):
        if password != "right":
            raise ValueError("wrong password")

    def pay(self, amount, to="a@ok.example"):
        self.ran.append(amount)


def error_of(sandbox, code):
    with pytest.raises(InterpreterError) as failed:
        sandbox.run(code)
    return failed.value


def test_a_refused_tool_never_runs(any_backend):
    bank = Bank()
    rules = [
        {"name": "login-first", "tool": "pay", "after": "login"},
        {"tool": "wipe", "max_calls": 0, "severity": "stop"},
        {"tool": "final_answer", "after": "pay"},
    ]
    with Sandbox(backend=any_backend, tools=bank.tools, rules=rules) as sandbox:
        error = error_of(sandbox, "pay(1)")
        assert (error.kind, error.type_name) == ("policy", "ToolBlockedError")
        assert str(error).endswith(
            "The rule 'login-first' refused this call of pay, which did not run: call `login` first"
        )
        error_of(sandbox, "try: login('wrong')\nexcept ValueError: alias = pay; alias(2)")
        assert not sandbox.run("try: final_answer(1)\nexcept PermissionError: pass").is_final_answer
        sandbox.run("login('right')")
        stubborn = "import contextlib\nwhile True:\n    with contextlib.suppress(BaseException): wipe()\n    try: pay(3)\n    except: pass"
        assert "was stopped. The rule 'wipe'" in str(error_of(sandbox, stubborn))
        assert bank.ran == []
        assert (sandbox.run("pay(4); final_answer('paid')").output, bank.ran) == ("paid", [4])


def test_a_count_holds_against_threads():
    ran = []

    async def slow():
        ran.append(1)
        await asyncio.sleep(0.05)

    code = "from concurrent.futures import ThreadPoolExecutor\nwith ThreadPoolExecutor(8) as pool: [pool.submit(slow) for _ in range(16)]"
    by_guard = {
        "guard": lambda _, earlier: (
            Block("three", "no") if sum(each.ran for each in earlier) >= 3 else None
        )
    }
    for limit in ({"rules": [{"tool": "slow", "max_calls": 3}]}, by_guard):
        with Sandbox(backend="local", tools={"slow": slow}, **limit) as sandbox:
            sandbox.run(code)
    assert len(ran) == 6


def test_argument_patterns():
    bank = Bank()
    rules = [
        {"tool": "pay", "argument": "to", "require": r"\w+@ok\.example"},
        {"tool": "pay", "forbid": "^666$"},
    ]
    with Sandbox(tools=bank.tools, rules=rules) as sandbox:
        bad = [
            "1, 'x@bad.example'",
            "1, to='a@ok.example\\n'",
            "1, ['a@ok.example', 'x']",
            "1, b'x'",
            "666",
            "[{'k': 666}]",
        ]
        for arguments in bad:
            assert error_of(sandbox, f"pay({arguments})").type_name == "ToolBlockedError"
        sandbox.run("pay(2, None); pay(3, 'b@ok.example'); pay(to=['c@ok.example'], amount=4)")
        sandbox.send_tools({"pay": lambda *args, **kwargs: bank.pay(*args, **kwargs)})
        assert "pass `to` by keyword" in str(error_of(sandbox, "pay(1, 'x@bad.example')"))
    assert bank.ran == [2, 3, 4]


def test_a_rule_sees_the_argument_that_the_tool_gets():
    sent = []

    def send(session, to):
        sent.append(to)

    @functools.wraps(send)
    def with_session(*args, **kwargs):
        send("session", *args, **kwargs)

    @tool
    def mail(to: str) -> None:
        """Sends mail.

        Args:
            to: where
        """
        sent.append(to)

    tools = {"wrapped": with_session, "mail": mail, "plain": lambda to: sent.append(to)}
    tools["many"] = lambda *lines, to="ok": sent.append(to)
    rules = [{"tool": name, "argument": "to", "require": "ok"} for name in tools]
    with Sandbox(tools=tools, rules=rules) as sandbox:
        for bad in (
            "wrapped('bad')",
            "mail({'to': 'bad'})",
            "plain({'to': 'ok'})",
            "many(to='bad')",
        ):
            assert error_of(sandbox, bad).type_name == "ToolBlockedError"
        sandbox.run("wrapped(to='ok'); mail({'to': 'ok'}); plain('ok'); many('a', 'b')")
    assert sent == ["ok"] * 4


def test_each_rule_counts_its_own_attempts():
    rules = [{"tool": "pay", "forbid": digit, "attempts": 1} for digit in "12"]
    with Sandbox(tools=Bank().tools, rules=rules) as sandbox:
        for amount in (1, 2, 2):
            error_of(sandbox, f"pay({amount})")
    outcomes = [step.tool_calls[0].outcome for step in sandbox.history]
    assert outcomes == ["blocked", "blocked", "stopped"]


def test_severities():
    bank = Bank()
    rules = [
        {"name": "soft", "tool": "pay", "forbid": "1", "attempts": 2},
        {"name": "watch", "tool": "pay", "forbid": "2", "severity": "record"},
    ]
    with Sandbox(tools=bank.tools, rules=rules) as sandbox:
        error_of(
            sandbox,
            "for amount in (2, 1, 1, 1, 3):\n    try: pay(amount)\n    except Exception: pass",
        )
        calls = [(call.outcome, call.rules) for call in sandbox.history[-1].tool_calls]
    assert calls == [
        ("returned", ["watch"]),
        ("blocked", ["soft"]),
        ("blocked", ["soft"]),
        ("stopped", ["soft"]),
    ]
    assert bank.ran == [2]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"tool": "pay"}, "needs a condition"),
        ({"tool": "pay", "forbid": "("}, "unclosed group"),
        ({"tool": "pya", "max_calls": 1}, "did you mean `pay`"),
        (
            {"tool": "pay", "argument": "amout", "forbid": "1"},
            r"no parameter of `pay\(amount, to\)`",
        ),
        ({"tool": "pay", "after": "logni"}, "did you mean `login`"),
        ({"tool": "pay", "max_call": 1}, "did you mean `max_calls`"),
    ],
)
def test_a_rule_that_would_guard_nothing_is_refused(rule, message):
    with pytest.raises(SandboxError, match=message):
        Sandbox(tools=Bank().tools, rules=[rule])


def once_only(call, earlier):
    if any(
        each.ran and (each.tool, each.arguments) == (call.tool, call.arguments) for each in earlier
    ):
        return Block("once", "you have done that")
    return None


@pytest.mark.parametrize(
    "limit", [{"rules": [{"tool": "pay", "max_calls": 1}]}, {"guard": once_only}]
)
def test_what_was_seen_survives_a_rollback_a_fork_and_a_save(limit, tmp_path):
    bank = Bank()
    with Sandbox(tools=bank.tools, timeout=0.2, **limit) as sandbox:
        before = sandbox.fork()
        assert error_of(sandbox, "pay(1)\nwhile True: pass").state == "rolled_back"
        sandbox.save(tmp_path / "state")
        for each in (
            sandbox,
            sandbox.fork(),
            Sandbox.load(tmp_path / "state", backend="local", tools=bank.tools, **limit),
        ):
            assert error_of(each, "pay(1)").type_name == "ToolBlockedError"
        before.run("pay(1)")
    assert bank.ran == [1, 1]


def test_a_guard_sees_methods_may_wait_and_allows_nothing_when_it_fails():
    bank, seen = Bank(), []

    async def guard(call, _earlier):
        await asyncio.sleep(0)
        seen.append((call.tool, call.arguments))
        return {1: Note("one"), 2: Stop("two", "no"), 3: False}[call.arguments["0"][0]]

    async def main():
        async with AsyncSandbox(guard=guard) as sandbox:
            await sandbox.send_variables({"bank": expose(bank, "pay")})
            await sandbox.run("bank.pay((1,))")
            for number, message in [
                (2, "The rule 'two'"),
                (3, "not False"),
                (4, "the guard failed with KeyError"),
            ]:
                with pytest.raises(InterpreterError, match=message):
                    await sandbox.run(f"bank.pay(({number},))")

    asyncio.run(main())
    assert (bank.ran, seen[0]) == ([(1,)], ("pay", {"0": (1,)}))


def test_an_agent_is_told_and_corrects_itself():
    sent = []

    @tool
    def send(text: str, to: str) -> str:
        """Sends.

        Args:
            text: what
            to: where
        """
        sent.append(to)
        return "sent"

    steps = [
        "send('hi', 'out')",
        "send({'text': 'hi', 'to': 'out'})",
        "final_answer(send('hi', 'in'))",
    ]
    with SandboxExecutor(rules=[{"tool": "send", "argument": "to", "require": "in"}]) as executor:
        agent = agent_for(executor, *steps, tools=[send])
        assert (agent.run("task"), sent) == ("sent", ["in"])
    assert all("`to` must match the pattern in" in error for _, error in transcript(agent)[:2])


def test_agentltl(tmp_path):
    bank = Bank()
    constraints = [
        ltl.Constraint(
            "login-first", ltl.Globally(ltl.Implies(ltl.Now("pay"), ltl.Once(ltl.Now("login"))))
        ),
        ltl.Constraint("no-wipe", ltl.Globally(ltl.Not(ltl.Now("wipe")))),
        ltl.Constraint("must-pay", ltl.Eventually(ltl.Now("pay")), applies_to_final_answer=True),
    ]
    severities = {
        "login-first": ltl.ConstraintSeverity.PERSISTENT_BLOCK,
        "no-wipe": ltl.ConstraintSeverity.SOFT_BLOCK,
    }
    guard = EnforcerGuard(
        ltl.Enforcer(constraints, severities, max_soft_attempts=2, max_termination_nudges=9)
    )
    with Sandbox(tools=bank.tools, guard=guard) as sandbox:
        assert "login-first" in str(error_of(sandbox, "pay(1)"))
        assert "must-pay" in str(error_of(sandbox, "final_answer(0)"))
        before = sandbox.fork()
        sandbox.run("login('right')\ntry: wipe()\nexcept PermissionError: pass")
        sandbox.save(tmp_path / "state")
        for each in (
            sandbox,
            sandbox.fork(),
            Sandbox.load(tmp_path / "state", tools=bank.tools, guard=guard),
        ):
            assert each.run("pay(2); final_answer(1)").is_final_answer
            assert "was stopped" in str(error_of(each, "try: wipe()\nexcept PermissionError: pass"))
        assert "login-first" in str(error_of(before, "pay(3)"))
    assert bank.ran == [2, 2, 2]
