"""`AsyncSandbox`."""

import asyncio
import contextvars
import functools

import pytest
from conftest import TOOLS

from pinfold import AsyncSandbox, InterpreterError


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@on_a_loop
async def test_everything_is_awaitable(backend):
    chunks = []
    async with AsyncSandbox(backend=backend, tools=TOOLS) as sandbox:
        await sandbox.send_variables({"a": 40})
        await sandbox.write_file("b", "2")
        code = "print(end='hi'); total = add(a, int(open('b').read())); final_answer(total)"
        step = await sandbox.run(code, on_output=lambda _, text: chunks.append(text))
        assert (step.output, step.is_final_answer, chunks) == (42, True, ["hi"])
        assert await sandbox.get_variable("total") == 42
        assert await sandbox.variable_names() == ["a", "total"]
        assert await sandbox.read_file("b") == b"2"


@on_a_loop
async def test_tools_run_on_the_loop_in_the_callers_context(backend):
    user, loop = contextvars.ContextVar("user"), asyncio.get_running_loop()

    async def who():
        await asyncio.sleep(0.01)
        return user.get(), asyncio.get_running_loop() is loop

    async with AsyncSandbox(
        backend=backend, tools={"who": who, "plain": lambda: user.get()}
    ) as sandbox:

        async def ask(name):
            user.set(name)
            return (await sandbox.run("sum(range(10**6)); who(), plain()")).output

        assert await asyncio.gather(ask("a"), ask("b")) == [(("a", True), "a"), (("b", True), "b")]


@on_a_loop
async def test_cancelling_the_task_stops_the_step_and_its_tool(backend):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def hang():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with AsyncSandbox(
        backend=backend, tools={"hang": hang, **TOOLS}, max_tool_calls=10**9
    ) as sandbox:
        await sandbox.run("keep = 1")
        for code in ("while True: pass", "while True: add(1, 1)", "hang()"):
            step = asyncio.create_task(sandbox.run(code))
            if code == "hang()":
                await started.wait()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(step, 0.2)
            assert (await sandbox.run("keep")).output == 1
        await asyncio.wait_for(cancelled.wait(), 5)


@on_a_loop
async def test_cancelling_a_queued_step_leaves_the_running_one_alone(backend):
    holding, release = asyncio.Event(), asyncio.Event()

    async def hold():
        holding.set()
        await release.wait()

    async with AsyncSandbox(backend=backend, tools={"hold": hold}) as sandbox:
        running = asyncio.create_task(sandbox.run("hold(); 'first'"))
        await holding.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sandbox.run("queued = 1"), 0.05)
        release.set()
        assert (await running).output == "first"
        assert await sandbox.variable_names() == []


@on_a_loop
async def test_a_tool_cannot_reenter_its_sandbox(backend):
    async with AsyncSandbox(backend=backend, tools={"again": lambda: sandbox.run("1")}) as sandbox:
        with pytest.raises(InterpreterError, match="a tool cannot use the sandbox that called it"):
            await sandbox.run("again()")


@on_a_loop
async def test_many_sandboxes_run_at_once(backend):
    barrier = asyncio.Barrier(20)

    async def meet():
        return await barrier.wait()

    async def one():
        async with AsyncSandbox(backend=backend, tools={"meet": meet}) as sandbox:
            return (await sandbox.run("meet()")).output

    assert sorted(await asyncio.gather(*(one() for _ in range(20)))) == list(range(20))
