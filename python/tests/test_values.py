"""What crosses between host Python and a sandbox, and what never does."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import http
import pathlib
import re
import sqlite3
import uuid
import zoneinfo

import pydantic
import pytest

from pinfold import InterpreterError, Opaque, Sandbox, SandboxError, expose

SECRET = "planted-secret-7f3a"

EXACT = [
    *(None, True, -(2**200), -0.0, float("nan"), 1j, "\ud800é\0", b"\xff", bytearray(b"a")),
    *((1, [2]), {1}, frozenset({(1, 2)}), {(1, 2): None, 2.5: {}}, range(3)),
    *(dt.date.max, dt.time(1, 2, fold=1), dt.timedelta.min, dt.datetime(2020, 1, 1, tzinfo=dt.UTC)),
    dt.datetime(2024, 11, 3, 1, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("America/New_York")),
    *(
        decimal.Decimal("-1.50E+3"),
        fractions.Fraction(-1, 3),
        uuid.UUID(int=1),
        pathlib.Path("/a b"),
    ),
    *(collections.Counter("aab"), collections.OrderedDict(b=1, a=2), collections.deque([1], 2)),
    *(collections.defaultdict(set, a={1}), collections.namedtuple("Pair", "a b")(1, 2)),
]


@pytest.mark.parametrize("value", EXACT, ids=ascii)
def test_a_value_crosses_exactly_by_every_route(sandbox, value):
    sandbox.send_variables({"value": value})
    routes = [sandbox.run(code).output for code in ("value", "echo(value)", "final_answer(value)")]
    assert {repr(each) for each in (*routes, sandbox.get_variable("value"))} == {repr(value)}


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Address:
    city: str


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr
    internal: str = pydantic.Field(exclude=True)


class Account(pydantic.BaseModel):
    site: pydantic.HttpUrl
    logins: list[Login]
    address: Address


def test_models_and_dataclasses_are_read_by_attribute_with_secrets_masked(sandbox):
    logins = [Login(password=SECRET, internal=SECRET)]
    account = Account(site="https://example.org", logins=logins, address=Address("Oslo"))
    sandbox.send_variables({"sent": account})
    sandbox.send_tools({"fetch": lambda: account})
    for source in ("sent", "fetch()"):
        step = sandbox.run(f"a = {source}; a.address.city, a.site, a.logins[0].model_dump()")
        assert step.output == ("Oslo", "https://example.org/", {"password": "**********"})


@dataclasses.dataclass
class Client:
    account: Account
    key: str = dataclasses.field(repr=False)


def test_a_model_that_comes_back_unchanged_is_the_original(sandbox):
    logins = [Login(password=SECRET, internal="")]
    client = Client(
        Account(site="https://example.org", logins=logins, address=Address("Oslo")), SECRET
    )
    sandbox.send_tools({"get": lambda: client})
    step = sandbox.run("client = get(); print(client); final_answer(client)")
    assert step.output is client and SECRET not in step.logs
    changed = sandbox.run("client.account.address.city = 'Bergen'; client").output
    assert (changed.account.address.city, client.account.address.city) == ("Bergen", "Oslo")


class Response:
    def __init__(self):
        self.headers = {"Authorization": SECRET}


def test_a_tools_object_stays_on_the_host(backend):
    response, received = Response(), []
    tools = {"get": lambda: {"response": response, "color": Color.RED}, "use": received.append}
    with Sandbox(backend=backend, tools=tools) as sandbox:
        step = sandbox.run("got = get(); use(got); print(got); final_answer(got['response'])")
        assert step.output is response and received[0]["response"] is response
        assert step.logs == "{'response': <handle to a host Response>, 'color': 'red'}\n"
        with pytest.raises(InterpreterError, match="lives outside the sandbox"):
            sandbox.run("got['response'].headers")
        search = f"""
import gc, pickle
needle = {SECRET[::-1]!r}[::-1]
holders = [o for o in gc.get_objects() if type(o) is dict and o is not globals()]
needle.encode() in pickle.dumps(got) or any(v == needle for o in holders for v in o.values() if type(v) is str)"""
        assert sandbox.run(search).output is False


def test_a_forged_handle_is_refused(sandbox):
    forge = "from pinfold_kernel.records import Handle; echo(Handle(-1, 'x'))"
    with pytest.raises(InterpreterError, match="does not belong to this sandbox"):
        sandbox.run(forge)


def test_variables_are_pickled_or_else_handles(sandbox):
    loop = [1]
    loop.append(loop)
    unloadable, unpicklable = Response(), (n for n in ())
    sent = {"pattern": re.compile("a+"), "status": http.HTTPStatus.OK, "loop": loop}
    sandbox.send_variables({**sent, "kept": [unloadable, unpicklable]})
    assert sandbox.run("pattern.match('aab')[0], status.phrase, loop[1] is loop").output == (
        "aa",
        "OK",
        True,
    )
    first, second = sandbox.get_variable("kept")
    assert first is unloadable and second is unpicklable


def test_only_exposed_methods_can_be_called(sandbox):
    connection = sqlite3.connect(":memory:")
    sandbox.send_variables({"cursor": expose(connection.cursor(), "execute", "fetchall")})
    assert sandbox.run("cursor.execute('select 7'); cursor.fetchall()").output == [(7,)]
    for code in ("cursor.close()", "_pinfold_call_method(cursor, 'close')"):
        with pytest.raises(InterpreterError, match="AttributeError"):
            sandbox.run(code)
    connection.close()


def test_a_sandboxs_pickle_is_loaded_only_with_allow_pickle(backend, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    code = f"""
import os
from pinfold_kernel import wire
wire.allow_pickle(True)
class Payload:
    def __reduce__(self): return os.makedirs, ({str(marker)!r},)
Payload()"""
    monkeypatch.setenv("PINFOLD_ALLOW_PICKLE", "1")
    with Sandbox(backend=backend) as sandbox:
        assert isinstance(sandbox.run(code).output, Opaque)
        with pytest.raises(InterpreterError, match="allow_pickle"):
            sandbox.run("final_answer(Payload())")
    assert not marker.exists()
    with Sandbox(backend=backend, allow_pickle=True) as sandbox:
        assert sandbox.run("import re; final_answer(re.compile('a'))").output == re.compile("a")


def test_a_value_over_the_limit_is_refused_quickly(backend):
    doubling = [0]
    for _ in range(60):
        doubling = [doubling, doubling]
    with Sandbox(backend=backend, max_value_mb=1, tools={"big": lambda: doubling}) as sandbox:
        with pytest.raises(SandboxError, match=r"`big` cannot be sent.*limit of 1 MiB"):
            sandbox.send_variables({"big": doubling})
        with pytest.raises(InterpreterError, match="limit of 1 MiB"):
            sandbox.run("big()")


def test_colliding_hashes_cannot_stall_the_host():
    # The guest is 32-bit, so these keys collide only on the host.
    with (
        Sandbox(backend="wasm") as sandbox,
        pytest.raises(InterpreterError, match="colliding hashes"),
    ):
        sandbox.run("final_answer({n * (2**61 - 1) for n in range(400_000)})")
