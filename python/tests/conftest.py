import functools
import os
import subprocess
from pathlib import Path

import pytest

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


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "docker":
        if not base_image():
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no Docker engine")
        monkeypatch.setenv("PINFOLD_DOCKER_BASE_IMAGE", base_image())
    return request.param


@pytest.fixture
def sandbox(backend):
    with Sandbox(backend=backend, tools=TOOLS) as started:
        yield started
