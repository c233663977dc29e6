"""A user's view of the daemon: plain HTTP, E2B's SDK and Pinfold's own backend."""

import contextlib
import functools
import json
import re
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
from e2b_code_interpreter import Sandbox as E2bSandbox

import pinfold

from . import API_KEY
from .shell import wait_until

# Longer than any test, so that no sandbox expires.
LIFETIME = 900
# Each request has a client of its own, so that a Service may pick another replica for it. Also, a
# shared client's pool can close a connection that it has just given to another thread.
fetch = functools.partial(
    httpx.request, trust_env=False, timeout=60, verify=ssl.create_default_context()
)


class Endpoint:
    """A replica, or a Service in front of several."""

    def __init__(self, url):
        self.url = url

    def request(self, method, path, headers=None, send=fetch, **options):
        headers = {"X-API-KEY": API_KEY, **(headers or {})}
        return send(method, self.url + path, headers=headers, **options)

    def is_ready(self):
        try:
            return fetch("GET", f"{self.url}/readyz", timeout=1).is_success
        except httpx.TransportError:
            return False

    def metric(self, name):
        metrics = fetch("GET", f"{self.url}/metrics").raise_for_status().text
        (value,) = re.findall(rf"^sandboxd_{name} (\d+)$", metrics, re.MULTILINE)
        return int(value)

    def sandbox_count(self):
        return self.metric("sandboxes")

    def create(self, code="pass"):
        """A sandbox that has run `code`, as the API describes it."""
        body = {"templateID": "code-interpreter-v1", "timeout": LIFETIME}
        sandbox = self.request("POST", "/v2/sandboxes", json=body).raise_for_status().json()
        self.evaluate(sandbox, code)
        return sandbox

    def pause(self, sandbox):
        return self.request("POST", f"/sandboxes/{sandbox['sandboxID']}/pause", json={})

    def connect(self, sandbox):
        return self.request("POST", f"/v2/sandboxes/{sandbox['sandboxID']}/connect", json={})

    def execute(self, sandbox, code, **options):
        return self.request("POST", "/execute", _tokens(sandbox), json={"code": code}, **options)

    def evaluate(self, sandbox, code, **options):
        """The text of the step's value."""
        results = events(self.execute(sandbox, code, **options), "result")
        return "".join(result["text"] for result in results)

    @contextlib.contextmanager
    def running_a_step(self, sandbox, code):
        """Yields the future of a step, which waits for the end of the block to run `code`."""
        wait = "import os, time\nopen('started', 'w').close()\n"
        wait += "while not os.path.exists('go'): time.sleep(0.05)\n"

        def file(method, path):
            return self.request(method, "/files", _tokens(sandbox), params={"path": path})

        with ThreadPoolExecutor() as pool:
            step = pool.submit(self.evaluate, sandbox, wait + code)
            wait_until("the step runs", lambda: file("GET", "started").is_success)
            try:
                yield step
            finally:
                file("POST", "go").raise_for_status()

    def owner(self, sandbox):
        return self.execute(sandbox, "pass").raise_for_status().headers["x-pinfold-replica"]

    def listed(self):
        """The ids of all sandboxes, in pages so small that some must span replicas."""
        pages = E2bSandbox.list(limit=4, **self._sdk_options())
        found = []
        while pages.has_next:
            found += [sandbox.sandbox_id for sandbox in pages.next_items()]
        return found

    def e2b(self):
        return E2bSandbox.create(timeout=LIFETIME, **self._sdk_options())

    def pinfold(self, sandbox=None, **settings):
        daemon = {"url": self.url, "api_key": API_KEY}
        if sandbox:
            daemon["sandbox_id"] = sandbox["sandboxID"]
        return pinfold.Sandbox(backend="sandboxd", sandboxd=daemon, **settings)

    def _sdk_options(self):
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": API_KEY}


def _tokens(sandbox):
    return {
        "E2b-Sandbox-Id": sandbox["sandboxID"],
        "X-Access-Token": sandbox["envdAccessToken"],
        "E2B-Traffic-Access-Token": sandbox["trafficAccessToken"],
    }


def events(reply, kind):
    """The events of one kind, from a step that must have run to its end without an error."""
    assert reply.status_code == 200, reply.text
    lines = [json.loads(line) for line in reply.text.splitlines()]
    assert lines[-1]["type"] == "end_of_execution"
    assert [line for line in lines if line["type"] == "error"] == []
    return [line for line in lines if line["type"] == kind]
