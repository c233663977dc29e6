"""Any replica serves any sandbox, and a sandbox runs in one place."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx


def test_any_replica_serves_any_sandbox(replicas):
    for owner in replicas:
        sandbox = owner.create("visitors = []")
        for replica in replicas:
            assert replica.owner(sandbox) == owner.advertised
            replica.evaluate(sandbox, f"visitors.append({replica.service!r})")
        assert owner.evaluate(sandbox, "visitors") == str([each.service for each in replicas])
    assert [replica.sandbox_count() for replica in replicas] == [1, 1, 1]


def test_a_websocket_reaches_the_owner(replicas):
    owner, other, _ = replicas
    sandbox = owner.create("x = 40")
    with other.pinfold(sandbox, tools={"add": lambda a, b: a + b}) as attached:
        attached.write_file("two", b"2")
        assert attached.run("y = add(x, int(open('two').read())); y").output == 42
        assert owner.evaluate(sandbox, "y") == "42"
        assert [replica.sandbox_count() for replica in replicas] == [1, 0, 0]


def test_a_signed_url_reaches_an_owner_that_has_just_started(replicas):
    other, newcomer, _ = replicas
    newcomer.drain()
    assert other.listed() == []
    newcomer.start()
    sandbox = newcomer.e2b()
    sandbox.files.write("note", "signed")
    url = httpx.URL(sandbox.download_url("note"))
    assert other.request("GET", url.raw_path.decode()).text == "signed"


def test_each_replica_lists_every_sandbox_once(replicas):
    paused, killed, *running = [replica.create() for replica in replicas for _ in range(4)]
    assert replicas[1].pause(paused).status_code == 204
    assert replicas[2].request("DELETE", f"/sandboxes/{killed['sandboxID']}").status_code == 204

    expected = sorted(sandbox["sandboxID"] for sandbox in [paused, *running])
    for replica in replicas:
        assert sorted(replica.listed()) == expected


def test_replicas_that_race_to_resume_a_sandbox_start_it_once(replicas):
    sandbox = replicas[0].create("count = 0")
    start = threading.Barrier(len(replicas), timeout=30)

    def resume(replica):
        start.wait()
        replica.connect(sandbox).raise_for_status()
        return int(replica.evaluate(sandbox, "count += 1; count"))

    counts = []
    with ThreadPoolExecutor(len(replicas)) as pool:
        for _ in range(8):
            assert replicas[0].pause(sandbox).status_code == 204
            counts += pool.map(resume, replicas)
            assert sum(replica.sandbox_count() for replica in replicas) == 1
    assert sorted(counts) == list(range(1, len(counts) + 1))
