"""A replica that is asked to stop hands its sandboxes over."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from harness import balancer
from harness.capacity import QUOTA, SECONDS_TO_SAVE, fill_and_drain
from harness.client import events
from harness.load import load
from harness.shell import wait_until


def test_a_rolling_restart_under_load_loses_nothing(replicas, report):
    with balancer.service(replicas) as service, load(service) as advance:
        for replica in replicas:
            assert replica.sandbox_count() > 0
            replica.drain()
            replica.start()
            service.wait_for(replica)
            rounds = advance()
    report(f"rolling restart of containers: {rounds} rounds, none failed or lost")


def test_a_running_step_finishes_and_its_sandbox_moves(replicas):
    leaving, staying, _ = replicas
    sandbox = leaving.create()
    with staying.running_a_step(sandbox, "late = 42; late") as step:
        leaving.start_draining()
        assert leaving.request("GET", "/healthz").is_success
        assert leaving.owner(leaving.create()) != leaving.advertised
        assert not step.done()
    assert step.result() == "42"
    assert leaving.wait() == 0

    assert sandbox["sandboxID"] in staying.listed()
    assert staying.evaluate(sandbox, "late") == "42"
    assert staying.owner(sandbox) != leaving.advertised


def test_a_draining_replica_passes_new_work_to_one_that_has_just_started(replicas):
    leaving, newcomer, absent = replicas
    absent.signal("TERM")
    newcomer.drain()
    absent.wait()
    with leaving.running_a_step(leaving.create(), "pass"):
        leaving.start_draining()
        assert leaving.request("POST", "/v2/sandboxes", json={}).status_code == 503
        newcomer.start()
        assert leaving.owner(leaving.create()) == newcomer.advertised


def test_a_websocket_through_a_draining_replica_loses_no_step(replicas):
    owner, *others = replicas
    sandboxes = [owner.create("count = 0") for _ in range(24)]
    stop = threading.Event()

    # Without a pause, a request is on its way whenever a replica sends its clients elsewhere.
    def keep_busy(attached):
        with attached:
            for count in itertools.count(1):
                assert attached.run("count += 1; count").output == count
                if stop.is_set():
                    return

    with balancer.service(others) as service, ThreadPoolExecutor(len(sandboxes)) as pool:
        clients = pool.map(keep_busy, map(service.pinfold, sandboxes))
        try:
            for replica in others * 2:
                replica.drain()
                replica.start()
                service.wait_for(replica)
        finally:
            stop.set()
        list(clients)


def test_variables_that_cannot_be_saved_are_named_once(replicas):
    leaving, staying, _ = replicas
    code = "survivor = 1; countdown = (n for n in range(3))"
    over_http, over_websocket = leaving.create(code), leaving.create(code)
    with staying.pinfold(over_websocket, tools={"double": lambda n: 2 * n}) as attached:
        assert attached.run("double(survivor)").output == 2
        leaving.drain()

        step = attached.run("double(survivor)")
        assert step.output == 2
        assert "countdown" in step.stderr
        assert "survivor" not in step.stderr
        assert attached.run("pass").stderr == ""

    (notice,) = events(staying.execute(over_http, "survivor"), "stderr")
    assert "countdown" in notice["text"]
    assert "survivor" not in notice["text"]
    assert events(staying.execute(over_http, "pass"), "stderr") == []


def test_busy_clients_do_not_prolong_a_drain(replicas, report):
    leaving, staying, _ = replicas
    step_seconds = 5
    # Several times as many as are saved at once.
    sandboxes = [leaving.create("import time; count = 0") for _ in range(96)]
    stop = threading.Event()

    def keep_busy(sandbox):
        code = f"time.sleep({step_seconds}); count += 1; count"
        for count in itertools.count(1):
            assert staying.evaluate(sandbox, code) == str(count)
            if stop.is_set():
                return

    with ThreadPoolExecutor(len(sandboxes)) as pool:
        clients = pool.map(keep_busy, sandboxes)
        try:
            wait_until("all are busy", lambda: leaving.metric("running_steps") == len(sandboxes))
            seconds = leaving.save_all(SECONDS_TO_SAVE)
        finally:
            stop.set()
        list(clients)
    report(f"drain of {len(sandboxes)} sandboxes with steps of {step_seconds} s: {seconds:.1f} s")
    assert seconds < 4 * step_seconds


def test_a_full_replica_drains_within_its_grace_period(replicas, report):
    code = "data = list(range(1000)); open('file', 'w').write('x' * 10_000)"
    check = "data == list(range(1000)) and open('file').read() == 'x' * 10_000"
    report(fill_and_drain(replicas, QUOTA, code, check))
