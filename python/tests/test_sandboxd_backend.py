"""What only the `sandboxd` backend has: shared sandboxes, and connections that break."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from daemons import until
from e2b_code_interpreter import Sandbox as E2bSandbox
from proxy import Wire

from pinfold import InterpreterError, Sandbox, SandboxError


@pytest.mark.parametrize("template", ["wasm", "local"])
def test_clients_share_variables_and_keep_their_own_tools(daemon, template):
    first = Sandbox(**daemon.settings(template=template), tools={"who": lambda: "first"})
    attach = daemon.settings(sandbox_id=first.id)
    second = Sandbox(**attach, tools={"who": lambda: "second"}, authorized_imports=[])
    first.run("count = 0")

    def work(sandbox):
        return {
            sandbox.run("n = count; name = who(); count = n + 1; name").output for _ in range(50)
        }

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(work, [first, second])) == [{"first"}, {"second"}]
    first.run("import os")
    with pytest.raises(InterpreterError, match="Import of os is not allowed"):
        second.run("import os")
    notebook = E2bSandbox.connect(first.id, **daemon.sdk())
    assert notebook.run_code("import os; count, 'who' in dir()").text == "(100, False)"

    second.cleanup()
    assert first.run("who()").output == "first"
    first.cleanup()
    with pytest.raises(SandboxError, match="was not found"):
        Sandbox(**attach)


def test_waiting_for_a_turn_is_not_step_time_and_can_be_cancelled(daemon):
    holding, release = threading.Event(), threading.Event()
    first = Sandbox(**daemon.settings(), tools={"hold": lambda: holding.set() or release.wait()})
    second = Sandbox(**daemon.settings(sandbox_id=first.id), timeout=2)
    with first, second, ThreadPoolExecutor() as pool:
        pool.submit(first.run, "x = 1; hold(); x = 2")
        holding.wait()
        queued = pool.submit(second.run, "x = 'never'")
        until(lambda: time.sleep(0.3) or second.cancel() or queued.done())
        with pytest.raises(InterpreterError, match="cancelled"):
            queued.result()
        threading.Timer(3, release.set).start()
        assert second.run("x").output == 2


def test_a_client_that_drops_reconnects_and_finds_its_variables(daemon):
    wire = Wire(daemon.url)
    with Sandbox(**daemon.settings(url=wire.url), tools={"cut": wire.cut}) as sandbox:
        sandbox.run("keep = 1")
        wire.cut()
        time.sleep(0.2)
        assert sandbox.run("keep").output == 1
        with pytest.raises(SandboxError, match="may have run"):
            sandbox.run("open('runs', 'a').write('x'); cut()")
        assert sandbox.run("keep, open('runs').read(), cut.__name__").output == (1, "x", "cut")


def test_a_client_is_told_when_another_has_lost_the_variables(daemon):
    with (
        Sandbox(**daemon.settings(template="local")) as first,
        Sandbox(**daemon.settings(sandbox_id=first.id)) as second,
    ):
        second.send_variables({"given": 1})
        with pytest.raises(InterpreterError):
            first.run("import os; os._exit(1)")
        with pytest.raises(InterpreterError, match="another client") as failed:
            second.run("given")
        assert (failed.value.state, second.run("given").output) == ("lost", 1)


def test_its_life_is_renewed_while_it_is_held_and_ends_when_it_is_dropped(start_daemon):
    daemon = start_daemon()
    sandbox = Sandbox(**daemon.settings(lifetime=6))
    time.sleep(8)
    assert (sandbox.run("1").output, daemon.metric("sandboxes")) == (1, 1)
    del sandbox
    until(lambda: daemon.metric("sandboxes") == 0)
    assert '"killed"' in daemon.log()


def test_renewing_leaves_a_paused_sandbox_paused(start_daemon):
    daemon = start_daemon()
    with Sandbox(**daemon.settings(lifetime=8)) as sandbox:
        sandbox.run("x = 1")
        E2bSandbox.pause(sandbox.id, **daemon.sdk())
        time.sleep(3)
        with pytest.raises(SandboxError, match="it is paused"):
            sandbox.run("x")
        with Sandbox(**daemon.settings(sandbox_id=sandbox.id)):
            assert sandbox.run("x").output == 1


def test_attaching_to_a_sandbox_with_network_takes_consent(start_daemon):
    daemon = start_daemon("[templates.open]\nbackend = 'local'\nnetwork = true")
    with (
        Sandbox(**daemon.settings(), network=True) as online,
        Sandbox(**daemon.settings()) as offline,
    ):
        with pytest.raises(SandboxError, match="set `network` to attach"):
            Sandbox(**daemon.settings(sandbox_id=online.id))
        for sandbox, network in [(online, True), (offline, False)]:
            sandbox.run("x = 1")
            with Sandbox(**daemon.settings(sandbox_id=sandbox.id), network=network) as attached:
                assert attached.run("x").output == 1


def test_frames_of_any_size_cross_whole(daemon):
    with Sandbox(**daemon.settings(), tools={"echo": lambda value: value}) as sandbox:
        # Among these are frames that just fill a piece, in each direction.
        for size in [*range((256 << 10) - 64, 256 << 10), 5 << 20]:
            data = os.urandom(size)
            sandbox.send_variables({"data": data})
            sandbox.run("data = echo(data)")
            assert sandbox.get_variable("data") == data


def test_packages_go_through_the_daemon(daemon):
    with Sandbox(**daemon.settings(), packages=["tabulate"]) as sandbox:
        assert (
            sandbox.run("import tabulate; tabulate.tabulate([[1]], tablefmt='plain')").output == "1"
        )
    with Sandbox(**daemon.settings(template="science")) as sandbox:
        assert sandbox.run("import pandas; pandas.Series([1, 2])").output.sum() == 3


@pytest.mark.parametrize("template", ["wasm", "local"])
def test_a_fork_has_its_clients_tools_and_variables_of_the_environment(daemon, template):
    settings = daemon.settings(template=template)
    with Sandbox(**settings, tools={"who": lambda: "me"}, env={"A": "a"}) as sandbox:
        sandbox.run("import os")
        with sandbox.fork() as twin:
            assert twin.run("who(), os.environ['A']").output == ("me", "a")
