import contextlib
import secrets
import signal

import pytest

pytest.register_assert_rewrite("harness")

from harness import compose, images  # noqa: E402
from harness.shell import run  # noqa: E402

FIGURES = pytest.StashKey[list[str]]()


@pytest.fixture(scope="session")
def store():
    """The URL of the S3 server. Everything that the run makes on the engine goes with it."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(images.remove)
        cleanup.callback(compose.remove)
        compose.remove()
        images.build_stand_ins()
        compose.compose("up", "--detach", "bucket")
        images.build_daemon()
        assert run("docker", "wait", compose.container("bucket")).strip() == "0"
        yield f"http://{compose.address('store', 'store')}:8333"


@pytest.fixture
def replicas(store):
    """Three new replicas, with an empty part of the store."""
    try:
        options = ["--detach", "--no-deps"]
        compose.compose("up", *options, *compose.REPLICAS, STORE_PREFIX=secrets.token_hex(8))
        yield [compose.Replica(service) for service in compose.REPLICAS]
    finally:
        print(compose.compose("logs", "--tail=40", *compose.REPLICAS))
        compose.remove(*compose.REPLICAS)


@pytest.fixture
def report(request):
    """Prints a measurement at the end of the run."""
    return request.config.stash.setdefault(FIGURES, []).append


def pytest_configure():
    # Fixtures are torn down after Ctrl-C. Let `timeout` and CI stop a run as cleanly.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter, config):
    if figures := config.stash.get(FIGURES, None):
        terminalreporter.section("measured")
        terminalreporter.line("\n".join(figures))
