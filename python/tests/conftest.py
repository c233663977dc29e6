import pytest

from pinfold import Sandbox

BACKENDS = ["wasm", "local"]


def fail(message):
    raise ValueError(message)


TOOLS = {"add": lambda a, b: a + b, "echo": lambda value: value, "fail": fail}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def sandbox(backend):
    with Sandbox(backend=backend, tools=TOOLS) as started:
        yield started
