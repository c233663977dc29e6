"""The daemon as its operator meets it: tenants, quotas, bad requests, stops and restarts."""

import contextlib
import gzip
import json
import pickle
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import e2b
import httpx
import pytest
from conftest import need_docker
from daemons import KEY, PROGRAMS, service_headers, until
from e2b_code_interpreter import Sandbox
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import pinfold

TENANTS = """
request_timeout = 4
[tenants.other]
api_key = "e2b_ff"
max_sandboxes = 3
max_memory_mb = 2100
max_running_steps = 1
max_request_mb = 1
max_saved = 1
"""
# A websocket message of this size is continued by the next.
PIECE = bytes(256 << 10)


def create(http, **fields):
    return http.post("/v2/sandboxes", json={"templateID": "base", **fields})


def run(http, grant, code):
    reply = http.post("/execute", json={"code": code}, headers=service_headers(grant))
    return [json.loads(line) for line in reply.raise_for_status().iter_lines()]


def raw_socket(daemon):
    return socket.create_connection(("127.0.0.1", urlsplit(daemon.url).port), timeout=20)


def websocket(daemon, grant, **options):
    url = daemon.url.replace("http", "ws") + "/pinfold/v1/kernel"
    return connect(url, additional_headers=service_headers(grant), proxy=None, **options)


def step_frame(code):
    return bytes(5) + pickle.dumps(("run", 1, "", code, False, (1 << 20,) * 3))


def test_a_key_is_generated_kept_private_and_never_logged(start_daemon):
    daemon = start_daemon(key=None)
    file = daemon.folder / "sandboxd.key"
    key = file.read_text().strip()
    assert file.stat().st_mode & 0o077 == 0
    sandbox = Sandbox.create(metadata={"job": "a\x1b"}, **daemon.sdk(key))
    assert create(daemon.http("e2b_wrong")).status_code == 401

    def command(*words):
        return subprocess.run(
            [PROGRAMS / "pinfold", *words, "--url", daemon.url],
            env=daemon.env,
            capture_output=True,
            text=True,
        )

    _, row = command("ls").stdout.splitlines()
    assert row.split()[:3] + row.split()[-1:] == [
        sandbox.sandbox_id,
        "base",
        "running",
        "job=a\\u{1b}",
    ]
    assert [command("kill", sandbox.sandbox_id).returncode for _ in range(2)] == [0, 2]
    for secret in (key, "e2b_wrong", sandbox._envd_access_token):
        assert secret not in daemon.log()
    daemon.stop()
    daemon.start()
    assert create(daemon.http(key)).status_code == 201


def test_a_tenant_cannot_see_or_touch_anothers_sandboxes(start_daemon):
    daemon = start_daemon(TENANTS)
    mine, theirs = daemon.http(), daemon.http("e2b_ff")
    running, paused, own = create(mine).json(), create(mine).json(), create(theirs).json()
    mine.post(f"/sandboxes/{paused['sandboxID']}/pause").raise_for_status()
    snapshot = mine.post(f"/sandboxes/{running['sandboxID']}/snapshots").json()["snapshotID"]

    assert [each["sandboxID"] for each in theirs.get("/v2/sandboxes").json()] == [own["sandboxID"]]
    assert (theirs.get("/snapshots").json(), create(theirs, templateID=snapshot).status_code) == (
        [],
        404,
    )
    assert theirs.delete(f"/templates/{snapshot}").status_code == 404
    for grant in (running, paused):
        base = f"/sandboxes/{grant['sandboxID']}"
        calls = [
            theirs.get(base),
            theirs.delete(base),
            theirs.get(f"{base}/metrics"),
            theirs.get(f"{base}/history"),
        ]
        calls += [
            theirs.post(f"{base}/{action}", json={"timeout": 1})
            for action in ("connect", "timeout", "pause", "fork", "snapshots")
        ]
        assert {call.status_code for call in calls} == {404}
        borrowed = service_headers({**own, "sandboxID": grant["sandboxID"]})
        for path in ("/execute", "/contexts", "/files?path=a", "/filesystem.Filesystem/Stat"):
            assert theirs.post(path, json={"code": "1"}, headers=borrowed).status_code == 401
    assert len(mine.get("/v2/sandboxes").json()) == 2


def test_quotas_refuse_and_are_given_back(start_daemon):
    daemon = start_daemon(TENANTS)
    http = daemon.http("e2b_ff")
    first, second = create(http).json(), create(http).json()
    assert "max_memory_mb" in create(http).json()["message"]
    assert create(http, memoryMB=4096).status_code == 400
    assert create(http, memoryMB=32).status_code == 201
    with pytest.raises(e2b.RateLimitException, match="max_sandboxes"):
        Sandbox.create(**daemon.sdk("e2b_ff"))

    with http.stream(
        "POST", "/execute", json={"code": "while True: pass"}, headers=service_headers(first)
    ):
        assert (
            http.post("/execute", json={"code": "1"}, headers=service_headers(second)).status_code
            == 429
        )
    until(lambda: daemon.metric("running_steps") == 0)
    assert run(http, second, "1")[1]["text"] == "1"
    assert [
        http.post(f"/sandboxes/{each['sandboxID']}/pause").status_code for each in (first, second)
    ] == [204, 429]
    assert "max_saved" in create(http, autoPause=True).json()["message"]
    assert create(http).status_code == 201


def test_a_client_cannot_widen_its_template(start_daemon):
    daemon = start_daemon("[templates.small]\nbackend = 'local'\nmemory_mb = 128\ntimeout = 3")
    for wider in (
        {"network": True},
        {"allow_subprocess": True},
        {"memory_mb": 256},
        {"timeout": 5},
        {"packages": ["six"]},
    ):
        with pytest.raises(pinfold.SandboxError, match="template"):
            pinfold.Sandbox(**daemon.settings(), **wider)
    assert daemon.metric("sandboxes") == 0
    with (
        pinfold.Sandbox(**daemon.settings()) as sandbox,
        pytest.raises(pinfold.InterpreterError, match="of 3 seconds"),
    ):
        sandbox.run("while True: pass")

    http = daemon.http()
    grant = create(http, allow_internet_access=True, pinfold={"allow_subprocess": True}).json()
    for code, error in [
        ("import socket; socket.socket()", "PermissionError"),
        ("!true", "PermissionError"),
        ("while True: pass", "TimeoutError"),
    ]:
        assert run(http, grant, code)[-2]["name"] == error
    # The daemon keeps the deadline, even for a client that does not.
    with websocket(daemon, grant) as link:
        link.send(step_frame("while True: pass"))
        _hello, accepted, last = (link.recv(20) for _ in range(3))
        assert (json.loads(accepted), json.loads(last)["recovered"]["fault"]) == (
            "accepted",
            "interrupted",
        )


def test_bad_requests_get_the_right_status_and_leave_it_serving(start_daemon):
    daemon = start_daemon(TENANTS)
    http = daemon.http("e2b_ff")
    grant = create(http).json()
    own, megabyte = service_headers(grant), b"x" * (1 << 20)
    bomb = {"content": gzip.compress(megabyte * 50), "headers": own | {"Content-Encoding": "gzip"}}
    replies = [
        (401, httpx.post(f"{daemon.url}/v2/sandboxes", trust_env=False)),
        (401, http.post("/execute", json={"code": "1"})),
        (401, http.get("/files?path=a", headers={"E2b-Sandbox-Id": grant["sandboxID"]})),
        (400, http.post("/v2/sandboxes", content=b"{")),
        (400, http.post("/v2/sandboxes", content=b"[" * 100_000)),
        (400, create(http, timeout=-1)),
        (400, create(http, timeout=10**6)),
        (400, create(http, envVars={"A=B": ""}, memoryMB=32)),
        (400, http.get("/v2/sandboxes?limit=many")),
        (400, http.get("/v2/sandboxes?nextToken=made-up")),
        (404, http.get("/sandboxes/..%2F..%2Fsnapshots")),
        (400, http.post("/execute", json={"code": 1}, headers=own)),
        (
            400,
            http.post(
                "/files",
                content=b"--x",
                headers=own | {"Content-Type": "multipart/form-data; boundary=x"},
            ),
        ),
        (400, http.post("/files?path=a%00b", content=b"", headers=own)),
        (400, http.get("/pinfold/v1/kernel", headers=own)),
        (413, create(http, metadata={"a": "b" * 300_000})),
        (413, http.post("/files?path=a", content=megabyte * 20, headers=own)),
        (413, http.post("/files?path=a", content=iter([megabyte] * 3), headers=own)),
        (413, http.post("/files?path=a", **bomb)),
        (501, http.put("/sandboxes/x/network")),
    ]
    assert [(reply.status_code, reply.json()["code"]) for _, reply in replies] == [
        (status, status) for status, _ in replies
    ]

    with (
        raw_socket(daemon) as garbage,
        raw_socket(daemon) as slow_head,
        raw_socket(daemon) as slow_body,
    ):
        garbage.sendall(b"\0\xff garbage\r\n\r\n")
        slow_head.sendall(b"POST /v2/sandboxes HTTP/1.1\r\n")
        slow_body.sendall(
            b"POST /v2/sandboxes HTTP/1.1\r\nHost: h\r\nX-API-KEY: e2b_ff\r\nContent-Length: 9\r\n\r\n{"
        )
        assert [each.recv(12) for each in (garbage, slow_head, slow_body)] == [
            b"HTTP/1.1 400",
            b"",
            b"HTTP/1.1 408",
        ]
    for nonsense in (["{"], [b""], [b"\x63" * 9], [PIECE + b"x"], [PIECE] * 5):
        with websocket(daemon, grant) as link, pytest.raises(ConnectionClosed):
            for message in nonsense:
                link.send(message)
            for _ in range(3):
                link.recv(20)
    assert run(daemon.http("e2b_ff"), grant, "6 * 7")[1]["text"] == "42"


def test_a_client_that_does_not_read_is_cut_off(start_daemon):
    daemon = start_daemon(TENANTS)
    http = daemon.http()
    grant = create(http).json()
    with http.stream(
        "POST",
        "/execute",
        json={"code": "while True: print('x' * 10000)"},
        headers=service_headers(grant),
    ):
        until(lambda: daemon.metric("step_seconds_count") == 1)
    assert run(daemon.http(), grant, "1")[1]["text"] == "1"


def test_a_websocket_that_is_not_read_holds_up_no_pause(start_daemon):
    daemon = start_daemon("drain_timeout = 1")
    http = daemon.http()
    grant = create(http).json()
    run(http, grant, "kept = 1")
    with websocket(daemon, grant, max_queue=1, close_timeout=0) as link:
        link.send(step_frame("while True: print('x' * 10000)"))
        until(lambda: daemon.metric("running_steps") == 1)
        assert http.post(f"/sandboxes/{grant['sandboxID']}/pause").status_code == 204
    http.post(f"/sandboxes/{grant['sandboxID']}/connect").raise_for_status()
    assert run(http, grant, "kept")[1]["text"] == "1"


@pytest.fixture
def small_quota(start_daemon):
    """A daemon and a sandbox of a tenant that may have 4 MiB under way, and a probe for room."""
    daemon = start_daemon("[tenants.other]\napi_key = 'e2b_ff'\nmax_request_mb = 1")
    http = daemon.http("e2b_ff")
    grant = create(http).json()

    def has_room():
        own = service_headers(grant)
        reply = http.post("/files?path=small", content=bytes(600 << 10), headers=own)
        assert reply.status_code in (200, 429)
        return reply.is_success

    return daemon, grant, has_room


def test_unread_downloads_count_toward_the_quota(small_quota):
    daemon, grant, has_room = small_quota
    http, own = daemon.http("e2b_ff"), service_headers(grant)
    run(http, grant, "open('large', 'wb').write(bytes(50 << 20))")
    with contextlib.ExitStack() as under_way:
        for _ in range(4):
            under_way.enter_context(http.stream("GET", "/files?path=large", headers=own))
        assert not has_room()
    until(has_room)


def test_unfinished_frames_count_toward_the_quota(small_quota):
    daemon, grant, has_room = small_quota
    with websocket(daemon, grant) as link:
        with contextlib.ExitStack() as under_way:
            for _ in range(5):
                unfinished = under_way.enter_context(websocket(daemon, grant))
                for _ in range(3):
                    unfinished.send(PIECE)
                assert unfinished.ping().wait(20)
            assert not has_room()
            for message in (PIECE, PIECE, PIECE, b""):
                link.send(message)
            _hello, refused = (json.loads(link.recv(20)) for _ in range(2))
            assert "max_request_mb" in refused["refused"]["problem"]
        until(has_room)
        link.send(step_frame("pass"))
        assert json.loads(link.recv(20)) == "accepted"


def test_a_kill_during_a_pause_stands(start_daemon):
    daemon = start_daemon()
    http = daemon.http()
    grant = create(http).json()
    base = f"/sandboxes/{grant['sandboxID']}"
    slow = "class Slow:\n    def __reduce__(self):\n        while True: pass\nslow = Slow()"
    run(http, grant, slow)
    with ThreadPoolExecutor() as pool:
        pause = pool.submit(daemon.http().post, f"{base}/pause")
        # Once the pause has begun, other calls wait for it.
        with pytest.raises(httpx.ReadTimeout):
            until(lambda: not http.get("/files?path=a", headers=service_headers(grant), timeout=1))
        assert http.delete(base).status_code == 204
        assert pause.result().is_error
    assert (http.get(base).status_code, http.get("/v2/sandboxes").json()) == (404, [])


def test_one_tenants_busy_loops_leave_the_api_and_others_working(start_daemon):
    daemon = start_daemon("[tenants.other]\napi_key = 'e2b_ff'")
    busy = [pinfold.Sandbox(**daemon.settings(), timeout=None) for _ in range(64)]

    def spin(sandbox):
        with pytest.raises(pinfold.InterpreterError):
            sandbox.run("while True: pass")

    threads = [threading.Thread(target=spin, args=(each,)) for each in busy]
    for thread in threads:
        thread.start()
    until(lambda: daemon.metric("running_steps") == 64)
    with Sandbox.create(**daemon.sdk("e2b_ff")) as sandbox:
        assert sandbox.run_code("sum(range(3 * 10**6))").text == "4499998500000"
    assert daemon.metric("running_steps") == 64
    for sandbox, thread in zip(busy, threads, strict=True):
        sandbox.cancel()
        thread.join()


def test_sigterm_lets_a_step_finish_and_a_paused_sandbox_outlives_it(start_daemon):
    daemon = start_daemon()
    paused, running = (Sandbox.create(**daemon.sdk()) for _ in range(2))
    paused.run_code("def f(): return 42\nopen('a', 'w').write('kept')")
    paused.pause()

    def stop(_message):
        daemon.process.terminate()
        until(lambda: daemon.http().get("/readyz").status_code == 503)
        assert (daemon.http().get("/healthz").status_code, create(daemon.http()).status_code) == (
            200,
            503,
        )
        running.files.write("go", "")

    code = "import os, time; print()\nwhile not os.path.exists('go'): time.sleep(0.05)\n'finished'"
    assert running.run_code(code, on_stdout=stop).text == "finished"
    assert daemon.process.wait(60) == 0
    daemon.start()
    assert (paused.connect().run_code("f(), open('a').read()").text, running.is_running()) == (
        "(42, 'kept')",
        False,
    )


def test_a_save_that_a_killed_run_had_claimed_is_resumed(start_daemon):
    daemon = start_daemon()
    sandbox = Sandbox.create(**daemon.sdk())
    sandbox.run_code("x = 5")
    sandbox.pause()
    daemon.stop(signal.SIGKILL)
    (daemon.folder / f"store/v1/sandboxes/{sandbox.sandbox_id}/1.claim").write_text('"0123456789"')
    daemon.start()
    assert sandbox.connect().run_code("x").text == "5"


def test_a_save_that_a_killed_run_had_not_finished_is_deleted(start_daemon):
    daemon = start_daemon()
    whole, *unfinished = (Sandbox.create(**daemon.sdk()) for _ in range(3))
    for sandbox in (whole, *unfinished):
        sandbox.pause()
    daemon.stop(signal.SIGKILL)
    saves = daemon.folder / "store/v1/sandboxes"
    for sandbox, part in zip(unfinished, ["state", "record"], strict=True):
        save = saves / sandbox.sandbox_id
        (save / "1.claim").write_text('"0123456789"')
        (save / f"1.{part}").rename(save / f"1.{part}#1")
        (save / "1.record").unlink(missing_ok=True)
    daemon.start()
    assert {path.parent.name for path in saves.glob("*/*")} == {whole.sandbox_id}
    assert whole.connect().run_code("1").text == "1"


def test_nothing_is_left_after_kill_9(start_daemon):
    daemon = start_daemon(f"""
        templates.wasm.backend = 'wasm'
        templates.local = {{ backend = 'local', allow_subprocess = true, warm = 1 }}
        templates.docker = {{ backend = 'docker', docker.base_image = '{need_docker()}' }}
    """)
    sandboxes = [
        Sandbox.create(template, **daemon.sdk()) for template in ("wasm", "local", "docker")
    ]
    for sandbox in sandboxes:
        sandbox.files.write("a", "a")
    sandboxes[0].pause()
    sandboxes[0].connect()
    pids = [
        sandboxes[1].run_code("import os; os.getpid()").text,
        sandboxes[1].commands.run("sleep 1000", background=True).pid,
    ]
    containers = ["docker", "ps", "-aq", "--filter", f"label=pinfold.host-pid={daemon.process.pid}"]
    assert subprocess.check_output(containers)

    daemon.stop(signal.SIGKILL)
    until(
        lambda: (
            not subprocess.check_output(containers) and not any((daemon.folder / "tmp").iterdir())
        )
    )
    until(
        lambda: (
            "S"
            not in subprocess.run(
                ["ps", "-o", "state=", "-p", ",".join(map(str, pids))],
                capture_output=True,
                text=True,
            ).stdout
        )
    )
    daemon.start()
    assert daemon.http().get("/v2/sandboxes").json() == []
    assert not [path for path in (daemon.folder / "store/v1").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            "[templates.a]\nmemory = 1",
            "template `a`: unknown setting `memory`; did you mean `memory_mb`?",
        ),
        ("[templates.a]\nauthorized_imports = []", "a template cannot enforce"),
        ("[templates.a]\nbackend = 'wasm'\nnetwork = true", "has no network"),
        (f"[tenants.a]\napi_key = '{KEY}'", "the same key"),
        (f"[tenants.a]\napi_key = {KEY}", "TOML parse error at line 2"),
    ],
)
def test_a_wrong_config_stops_it_with_a_reason(tmp_path, config, message):
    (tmp_path / "c.toml").write_text(config)
    env = {
        "PINFOLD_SANDBOXD_API_KEY": KEY,
        "PINFOLD_DATA_DIR": str(tmp_path),
        "HOME": str(tmp_path),
    }
    ended = subprocess.run(
        [PROGRAMS / "sandboxd", "--listen", "127.0.0.1:0", "--config", tmp_path / "c.toml"],
        env=env,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (ended.returncode, message in ended.stderr, KEY in ended.stderr) == (2, True, False), (
        ended.stderr
    )


def test_a_snapshot_stays_as_narrow_as_its_sandbox_and_extras_need_leave(start_daemon):
    daemon = start_daemon("[templates.small]\nbackend = 'wasm'\ninstall = ['tabulate']")
    http = daemon.http()
    grant = create(http, memoryMB=64).json()
    snapshot = http.post(f"/sandboxes/{grant['sandboxID']}/snapshots").json()["snapshotID"]
    assert create(http, templateID=snapshot).json()["memoryMB"] == 64
    assert "does not allow" in run(http, grant, "%pip install tabulate[widechars]")[0]["value"]


def test_a_second_daemon_cannot_take_the_same_store(start_daemon):
    command = [PROGRAMS / "sandboxd", "--listen", "127.0.0.1:0"]
    second = subprocess.run(command, env=start_daemon().env, capture_output=True, timeout=60)
    assert (second.returncode, b"another daemon uses the store" in second.stderr) == (2, True)
