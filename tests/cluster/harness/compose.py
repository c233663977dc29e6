"""The services of `deploy/compose.yaml`, and what can go wrong with them."""

import contextlib
import os
import re

from . import API_KEY, ROOT, STORE_SECRET, TOOLS, images
from .client import Endpoint
from .shell import Stopwatch, inspect, run, wait_until

PROJECT = "pinfold-cluster-test"
REPLICAS = ["replica-1", "replica-2", "replica-3"]


def compose(*arguments, **variables):
    files = [ROOT / "deploy/compose.yaml", ROOT / "tests/cluster/compose.override.yaml"]
    variables |= {
        "PINFOLD_SANDBOXD_API_KEY": API_KEY,
        "SANDBOXD_IMAGE": images.name("sandboxd"),
        "STORE_IMAGE": images.name("store"),
        "STORE_SECRET": STORE_SECRET,
    }
    options = [f"--file={file}" for file in files]
    return run(TOOLS / "bin/docker-compose", *options, *arguments, env=os.environ | variables)


def container(service):
    return f"{PROJECT}-{service}-1"


def address(service, network):
    networks = inspect(container(service))["NetworkSettings"]["Networks"]
    return networks[f"{PROJECT}_{network}"]["IPAddress"]


def remove(*services):
    """Removes the services, or else everything, without waiting for a drain."""
    if services:
        run("docker", "rm", "--force", "--volumes", *map(container, services))
    else:
        compose("down", "--volumes", "--timeout=0")


class Replica(Endpoint):
    def __init__(self, service):
        self.service = service
        self.container = container(service)
        self.advertised = f"http://{service}:49900"
        self._find()

    def start(self):
        run("docker", "start", self.container)
        self._find()

    def signal(self, name):
        run("docker", "kill", "--signal", name, self.container)

    def wait(self):
        """The exit status."""
        return int(run("docker", "wait", self.container))

    def start_draining(self):
        self.signal("TERM")
        wait_until("readiness fails", lambda: self.request("GET", "/readyz").status_code == 503)

    def drain(self):
        self.signal("TERM")
        assert self.wait() == 0

    def save_all(self, timeout):
        """Drains it, and returns the seconds until its last sandbox was saved."""
        with Stopwatch() as saving:
            self.signal("TERM")
            wait_until("all are saved", lambda: self.sandbox_count() == 0, timeout, period=0.2)
        assert self.wait() == 0
        return saving.seconds

    def kill(self):
        self.signal("KILL")
        self.wait()

    def is_running(self):
        return inspect(self.container)["State"]["Running"]

    def memory_mib(self):
        """The container's working set, which is what Kubernetes' autoscaler goes by too."""
        usage = run("docker", "stats", "--no-stream", "--format={{.MemUsage}}", self.container)
        number, prefix = re.match(r"([\d.]+)([KMG])iB", usage).groups()
        return float(number) * 1024 ** ("KMG".index(prefix) - 1)

    @contextlib.contextmanager
    def killed(self):
        self.kill()
        yield
        self.start()

    @contextlib.contextmanager
    def frozen(self):
        """Like a lost node, it neither answers nor closes its connections."""
        run("docker", "pause", self.container)
        try:
            yield
        finally:
            run("docker", "unpause", self.container)

    @contextlib.contextmanager
    def cut_off_from_the_store(self):
        """Drops the store's packets in silence, which is harder to notice than a refusal."""
        self._nft(f"""add table ip cut
            add chain ip cut in {{ type filter hook input priority 0; }}
            add rule ip cut in ip saddr {address("store", "store")} drop""")
        yield
        self._nft("delete table ip cut")

    def _nft(self, rules):
        options = ["--rm", "--cap-add=NET_ADMIN", f"--network=container:{self.container}"]
        run("docker", "run", *options, images.name("node"), "nft", rules)

    def _find(self):
        def is_up():
            host = address(self.service, "replicas")
            assert host, f"{self.service} has stopped:\n{compose('logs', self.service)}"
            self.url = f"http://{host}:49900"
            return self.is_ready()

        wait_until(f"{self.service} is ready", is_up)
