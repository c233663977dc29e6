"""What the replicas take for granted about the store."""

import threading
from concurrent.futures import ThreadPoolExecutor

from harness import s3
from harness.client import fetch

CONTENDERS = 3
KEYS = 20


def test_one_of_racing_conditional_writes_wins(store):
    def race(url):
        start = threading.Barrier(CONTENDERS, timeout=30)

        def claim(contender):
            start.wait()
            return s3.request("PUT", url, b"%d" % contender, {"If-None-Match": "*"}).status_code

        with ThreadPoolExecutor(CONTENDERS) as contenders:
            statuses = list(contenders.map(claim, range(CONTENDERS)))
        assert sorted(statuses) == [200] + [412] * (CONTENDERS - 1)
        assert int(s3.request("GET", url).content) == statuses.index(200)
        s3.request("DELETE", url).raise_for_status()

    # SeaweedFS makes a loser wait a second or more, so the races run side by side.
    urls = [f"{store}/sandboxes/race/{key}" for key in range(KEYS)]
    with ThreadPoolExecutor(KEYS) as races:
        for _ in range(3):
            list(races.map(race, urls))


def test_the_store_wants_its_key(store):
    assert fetch("PUT", f"{store}/sandboxes/anonymous", content=b"").status_code == 403
