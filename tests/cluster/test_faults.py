"""A replica that dies, hangs or loses the store harms only what it must."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.compose import Replica
from harness.shell import Stopwatch, wait_until

from pinfold import SandboxError

# Seconds within which an error counts as prompt.
PROMPT = 10


def assert_lost(replica, sandbox):
    with Stopwatch() as waiting:
        reply = replica.execute(sandbox, "1")
    assert reply.status_code == 502
    assert "replica" in reply.json()["message"]
    assert waiting.seconds < PROMPT
    return waiting.seconds


def test_a_killed_replica_takes_only_its_running_sandboxes(replicas, report):
    victim, *survivors = replicas
    lost, paused = victim.create(), victim.create("x = 'paused'")
    others = [replica.create("x = 'running'") for replica in survivors]
    assert victim.pause(paused).status_code == 204
    victim.kill()

    seconds = max(assert_lost(replica, lost) for replica in survivors)
    report(f"502 for a sandbox of a killed container: {seconds:.2f} s")
    for replica in survivors:
        assert [replica.evaluate(sandbox, "x") for sandbox in others] == ["running", "running"]
        assert {sandbox["sandboxID"] for sandbox in [paused, *others]} <= set(replica.listed())
    survivors[0].connect(paused).raise_for_status()
    assert survivors[1].evaluate(paused, "x") == "paused"


@pytest.mark.parametrize("loss", [Replica.killed, Replica.frozen])
def test_a_step_on_a_lost_replica_fails_promptly(replicas, loss):
    victim, survivor, _ = replicas
    started = threading.Event()
    attached = survivor.pinfold(victim.create("import time"), tools={"started": started.set})
    with attached, ThreadPoolExecutor() as pool:
        step = pool.submit(attached.run, "started(); time.sleep(25)")
        assert started.wait(PROMPT)
        with loss(victim), pytest.raises(SandboxError):
            step.result(timeout=PROMPT)


def test_a_lost_sandbox_does_not_come_back_from_an_old_save(replicas):
    victim, survivor, _ = replicas
    sandbox = victim.create("x = 'old'")
    assert victim.pause(sandbox).status_code == 204
    victim.connect(sandbox).raise_for_status()
    victim.evaluate(sandbox, "x = 'new'")
    with victim.killed():
        assert_lost(survivor, sandbox)

    # The new process has the same URL, and none of the memory.
    for replica in replicas:
        assert replica.connect(sandbox).is_error
        assert replica.execute(sandbox, "x").status_code == 502
        assert replica.sandbox_count() == 0


def test_a_silent_replica_keeps_its_sandboxes(replicas, report):
    silent, other, _ = replicas
    sandbox = silent.create("x = 42")
    assert other.evaluate(sandbox, "x") == "42"
    with silent.frozen():
        report(f"502 for a sandbox of a frozen container: {assert_lost(other, sandbox):.1f} s")
        assert other.sandbox_count() == 0
    wait_until("it is served again", lambda: other.execute(sandbox, "x").is_success, PROMPT)
    assert other.evaluate(sandbox, "x") == "42"
    assert other.owner(sandbox) == silent.advertised


def test_a_replica_without_the_store_keeps_serving(replicas, report):
    isolated, other, _ = replicas
    sandbox = isolated.create("x = 1")
    with isolated.cut_off_from_the_store():
        assert isolated.evaluate(sandbox, "x += 1; x") == "2"
        with Stopwatch() as refusing:
            assert isolated.pause(sandbox).status_code == 503
        assert other.evaluate(sandbox, "x += 1; x") == "3"
        assert isolated.request("GET", "/healthz").is_success
    report(f"503 for a pause without the store: {refusing.seconds:.1f} s")

    assert isolated.pause(sandbox).status_code == 204
    other.connect(sandbox).raise_for_status()
    assert other.evaluate(sandbox, "x") == "3"


def test_a_drain_without_the_store_waits_for_it(replicas, report):
    isolated, other, _ = replicas
    # Several times as many as are saved at once, so that most have to wait their turn.
    sandboxes = [isolated.create("count = 0") for _ in range(96)]
    count, waits = 0, []

    def step(sandbox):
        with Stopwatch() as stepping:
            assert other.evaluate(sandbox, "count += 1; count") == str(count)
        return stepping.seconds

    with isolated.cut_off_from_the_store(), ThreadPoolExecutor(len(sandboxes)) as pool:
        isolated.signal("TERM")
        # Long enough for attempts to save to fail, with steps in between.
        deadline = time.monotonic() + 15
        while time.monotonic() < deadline:
            time.sleep(0.5)
            count += 1
            waits += pool.map(step, sandboxes)
        assert isolated.is_running()
    report(f"slowest step during a drain without the store: {max(waits):.1f} s")

    assert isolated.wait() == 0
    for sandbox in sandboxes:
        assert other.evaluate(sandbox, "count") == str(count)
        assert other.owner(sandbox) != isolated.advertised
    assert max(waits) < PROMPT
