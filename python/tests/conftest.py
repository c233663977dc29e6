import functools
import os
import subprocess
from pathlib import Path

import pytest
from daemons import KEY, Daemon

from pinfold import Sandbox

BACKENDS = ["wasm", "local", "docker"]


def fail(message):
    raise ValueError(message)


TOOLS = {"add": lambda a, b: a + b, "echo": lambda value: value, "fail": fail}


@functools.cache
def base_image():
    return subprocess.check_output(
        Path(__file__).parents[2] / "scripts/test-image", text=True
    ).strip()


def need_docker():
    if not base_image():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no Docker engine")
    return base_image()


@pytest.fixture
def start_daemon(tmp_path_factory):
    started = []

    def start(config="", **options):
        started.append(Daemon(tmp_path_factory.mktemp("daemon"), config, **options))
        return started[-1]

    yield start
    for daemon in started:
        daemon.stop()


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    config = """
        default_template = "wasm"
        templates.wasm = { backend = "wasm", install = ["tabulate"] }
        templates.local = { backend = "local", allow_subprocess = true, install = ["*"] }
        templates.science = { backend = "local", packages = ["pandas", "matplotlib"] }
    """
    started = Daemon(tmp_path_factory.mktemp("daemon"), config)
    yield started
    started.stop()


@pytest.fixture(scope="session")
def docker_daemon(tmp_path_factory):
    """It stands in for E2B."""
    template = f"backend = 'docker'\nallow_subprocess = true\ndocker.base_image = '{need_docker()}'"
    started = Daemon(tmp_path_factory.mktemp("daemon"), f"[templates.docker]\n{template}")
    yield started
    started.stop()


@pytest.fixture
def prepare_backend(request, monkeypatch):
    """Sets the variables with which a backend's name is all that a sandbox needs."""

    def prepare(name):
        variables = {}
        if name == "docker":
            variables = {"PINFOLD_DOCKER_BASE_IMAGE": need_docker()}
        elif name == "sandboxd":
            url = request.getfixturevalue("daemon").url
            variables = {"PINFOLD_SANDBOXD_URL": url, "PINFOLD_SANDBOXD_API_KEY": KEY}
        elif name == "e2b":
            url = request.getfixturevalue("docker_daemon").url
            variables = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": KEY}
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        return name

    return prepare


@pytest.fixture(params=BACKENDS)
def backend(request, prepare_backend):
    return prepare_backend(request.param)


@pytest.fixture(params=[*BACKENDS, "sandboxd", "e2b"])
def any_backend(request, prepare_backend):
    return prepare_backend(request.param)


@pytest.fixture
def sandbox(backend):
    with Sandbox(backend=backend, tools=TOOLS) as started:
        yield started
