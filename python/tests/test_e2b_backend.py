"""The `e2b` backend against sandboxd with a Docker template, through a proxy that misbehaves."""

import json
import os
import select
import time

import pytest
from daemons import KEY, until
from proxy import HttpProxy

from pinfold import InterpreterError, Sandbox, SandboxError

END = b'{"type":"end_of_execution"}\n'
COUNTED = "runs += 1; print('running', flush=True); time.sleep(0.5); 'done'"


@pytest.fixture
def proxy(docker_daemon):
    started = HttpProxy(docker_daemon.url)
    yield started
    started.close()
    until(lambda: docker_daemon.metric("sandboxes") == 0)


def start(proxy, e2b=(), **settings):
    own = {"api_url": proxy.url, "sandbox_url": proxy.url, "api_key": KEY, **dict(e2b)}
    return Sandbox(backend="e2b", e2b=own, **settings)


@pytest.fixture
def sandbox(proxy):
    with start(proxy) as started:
        started.run("import time; runs = 0")
        yield started


def once(proxy, path, fault):
    def apply(exchange):
        if exchange.path.startswith(path):
            proxy.fault = lambda _: False
            return fault(exchange)
        return False

    proxy.fault = apply


def test_a_missing_or_wrong_key_is_named_and_never_shown(proxy, monkeypatch):
    monkeypatch.delenv("E2B_API_KEY", raising=False)
    with pytest.raises(SandboxError, match="no key for E2B; set E2B_API_KEY"):
        start(proxy, {"api_key": None})
    with pytest.raises(SandboxError, match=r"401.*set E2B_API_KEY"):
        start(proxy, {"api_key": "e2b_wrong"})
    once(proxy, "/v2", lambda it: it.answer(401, f"bad key {it.headers['X-API-KEY']}".encode()))
    with pytest.raises(SandboxError, match="bad key <key>"):
        start(proxy)


def test_create_asks_for_a_short_life_and_no_network_and_keeps_the_key_from_the_sandbox(proxy):
    with start(proxy, {"metadata": {"job": "7"}, "lifetime": 8}) as sandbox:
        sandbox.run("x = 1; import time; time.sleep(10)")
        with start(proxy, {"sandbox_id": sandbox.id, "lifetime": 8}) as attached:
            assert attached.run("x").output == 1
        assert sandbox.run("x + 1").output == 2
    asked = json.loads(proxy.requests[0].body)
    assert asked["network"] == {"allowPublicTraffic": False}
    assert (asked["timeout"], asked["allow_internet_access"], asked["metadata"]["job"]) == (
        8,
        False,
        "7",
    )
    assert all(
        ("X-API-KEY" in each.headers) != ("E2b-Sandbox-Id" in each.headers)
        for each in proxy.requests
    )


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(proxy, status):
    times = []

    def refuse_twice(exchange):
        if exchange.path == "/v2/sandboxes":
            times.append(time.monotonic())
            return len(times) < 3 and exchange.answer(status, b"{}", Retry_After="1")
        return False

    proxy.fault = refuse_twice
    start(proxy).cleanup()
    assert len(times) == 3 and times[2] - times[0] >= 2
    proxy.fault = lambda it: (
        it.command == "POST" and it.answer(status, b'{"message": "busy"}', Retry_After="3600")
    )
    with pytest.raises(SandboxError, match=f"{status}.*busy"):
        start(proxy)


@pytest.mark.parametrize("reply", [None, 504])
def test_a_retried_create_leaks_no_second_sandbox(proxy, docker_daemon, reply):
    def lose_the_reply(exchange):
        exchange.ask_upstream().read()
        return reply is None or exchange.answer(reply, b"")

    once(proxy, "/v2/sandboxes", lose_the_reply)
    with start(proxy) as sandbox:
        assert [each["sandboxID"] for each in docker_daemon.http().get("/v2/sandboxes").json()] == [
            sandbox.id
        ]


def test_a_step_that_is_refused_is_not_sent_again(proxy, sandbox):
    once(
        proxy,
        "/execute",
        lambda it: it.ask_upstream().read() and it.answer(503, b"", Retry_After="1"),
    )
    with pytest.raises(SandboxError, match="503"):
        sandbox.run(COUNTED)
    assert sandbox.run("runs").output == 1


def test_a_stream_that_is_cut(proxy, sandbox):
    def until_it_prints(lines):
        for line in lines:
            if b"stdout" in line:
                return
            yield line

    once(proxy, "/execute", lambda it: it.forward(until_it_prints))
    with pytest.raises(SandboxError, match="cut before its end"):
        sandbox.run(COUNTED)
    assert sandbox.run("runs").output == 1
    # With all but the end marker, the result is known.
    once(
        proxy,
        "/execute",
        lambda it: it.forward(lambda lines: (each for each in lines if each != END)),
    )
    assert (sandbox.run(COUNTED).output, sandbox.run("runs").output) == ("done", 2)


def test_an_expired_sandbox(sandbox, docker_daemon):
    docker_daemon.http().post(f"/sandboxes/{sandbox.id}/timeout", json={"timeout": 0})
    until(lambda: docker_daemon.metric("sandboxes") == 0)
    for _ in range(2):
        with pytest.raises(SandboxError, match=r"not found.*start a new one"):
            sandbox.run("1")


def test_a_restarted_context(proxy, sandbox, docker_daemon):
    def restart(lines):
        for line in lines:
            if b"stdout" in line:
                docker_daemon.http().post(
                    "/contexts/default/restart", headers=headers
                ).raise_for_status()
                yield (
                    b'{"type":"error","name":"ContextRestarting","value":"","traceback":""}\n' + END
                )
                return
            yield line

    headers = {
        name: value for name, value in proxy.requests[-1].headers.items() if "content" not in name
    }
    once(proxy, "/execute", lambda it: it.forward(restart))
    with pytest.raises(SandboxError, match="context was restarted"):
        sandbox.run(COUNTED)
    assert sandbox.run("runs").output == 1


def test_an_output_flood_stays_under_the_rate_limit_and_a_loss_is_noticed(proxy, sandbox):
    def limited(most):
        """Jupyter drops what is beyond so many messages in three seconds."""

        def edit(lines):
            sent = []
            for line in lines:
                now = time.monotonic()
                sent = [each for each in sent if now - each < 3] + [now] * line.count(b"\\n")
                if len(sent) <= most or b"stdout" not in line:
                    yield line

        return lambda exchange: exchange.forward(edit)

    flood, printed = "for i in range(20_000): print(i, flush=True); time.sleep(0.0001)", []
    once(proxy, "/execute", limited(3000))
    sandbox.run(flood, on_output=lambda _, text: printed.append(text))
    assert "".join(printed).split() == [str(i) for i in range(20_000)]

    def drop_one(lines):
        return (line for number, line in enumerate(lines) if number != 3)

    once(proxy, "/execute", lambda it: it.forward(drop_one))
    with pytest.raises(SandboxError, match="dropped a part of its output"):
        sandbox.run(flood)
    assert sandbox.run("1").output == 1


def test_the_hang_after_a_disconnect(proxy, sandbox):
    """E2B's server drops a cell that follows a disconnect at once, and sends only keepalives."""
    hung = []

    def hang_twice(exchange):
        if exchange.path != "/execute" or len(hung) == 2:
            return False
        hung.append(exchange.body)
        exchange.answer(200, b"")
        while not select.select([exchange.connection], [], [], 0.2)[0]:
            exchange.wfile.write(b'{"type":"keepalive"}\n')
        return True

    once(proxy, "/execute", lambda it: it.forward(lambda lines: [next(lines), next(lines)]))
    with pytest.raises(SandboxError, match="cut"):
        sandbox.run(COUNTED)
    proxy.fault = hang_twice
    assert sandbox.run("runs += 10; runs").output == 11
    assert [b"request" in body for body in hung] == [False, False]


def test_packages_displays_and_large_values(proxy):
    with start(proxy, packages=["pillow"], tools={"echo": lambda value: value}) as sandbox:
        step = sandbox.run(
            "from PIL import Image\ndisplay(Image.new('RGB', (3, 2)))\nlen(echo(bytes(5_000_000)))"
        )
        assert (step.output, step.displays[0].mime) == (5_000_000, "image/png")
        sandbox.install_packages(["tabulate"])
        with pytest.raises(InterpreterError):
            sandbox.run("import os; os._exit(1)")
        assert sandbox.run("import tabulate, PIL.Image; echo(1)").output == 1


@pytest.mark.skipif(
    not os.environ.get("PINFOLD_TEST_E2B_KEY"),
    reason="PINFOLD_TEST_E2B_KEY has no key for E2B's cloud",
)
def test_live():
    settings = {"e2b": {"api_key": os.environ["PINFOLD_TEST_E2B_KEY"]}, "timeout": 5}
    with Sandbox(
        backend="e2b", tools={"add": lambda a, b: a + b}, packages=["tabulate"], **settings
    ) as sandbox:
        sandbox.write_file("n", "40")
        sandbox.run("import tabulate; n = int(open('n').read())")
        with pytest.raises(InterpreterError, match="maximum execution time"):
            sandbox.run("while True: pass")
        assert sandbox.run("final_answer((add(n, 2), b'x'))").output == (42, b"x")
