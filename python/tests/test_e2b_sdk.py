"""E2B's own SDK, and smolagents' executor on it, unchanged, against sandboxd."""

import asyncio
import base64
import io
import threading

import e2b
import httpx
import pytest
from daemons import until
from e2b_code_interpreter import AsyncSandbox, Sandbox
from smolagents import CodeAgent
from test_smolagents import Scripted, lookup


@pytest.fixture(params=["wasm", "local", "docker"])
def create(request):
    daemon = request.getfixturevalue("docker_daemon" if request.param == "docker" else "daemon")
    made = []

    def create(**options):
        made.append(Sandbox.create(request.param, **options, **daemon.sdk()))
        return made[-1]

    create.template, create.sdk = request.param, daemon.sdk()
    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def wasm(daemon):
    with Sandbox.create(**daemon.sdk()) as sandbox:
        yield sandbox


def test_cells_behave_as_in_a_notebook(create):
    sandbox = create(envs={"A": "it's"})
    first = sandbox.run_code(
        "import os, sys\nx = 6\nprint('a\\u2028', x)\nprint('é', file=sys.stderr)\nx * 7"
    )
    printed = ["".join(stream) for stream in (first.logs.stdout, first.logs.stderr)]
    assert (first.text, printed) == ("42", ["a\u2028 6\n", "é\n"])
    assert first.execution_count == 1
    assert sandbox.run_code("os.environ['A'] + os.environ['B']", envs={"B": "'!"}).text == "it's'!"
    assert sandbox.run_code("'B' in os.environ").text == "False"
    assert sandbox.run_code("{'a': [1, 10**30]}").results[0].json == {"a": [1, 10**30]}
    assert sandbox.run_code("\n    y = 1\n    y;").results == []
    assert len("".join(sandbox.run_code("print('x' * 3_000_000)").logs.stdout)) == 3_000_001

    error = sandbox.run_code("def f():\n    raise KeyError('k' * 100_000)\nf()").error
    assert (error.name, len(error.value), "line 2, in f" in error.traceback) == (
        "KeyError",
        100_002,
        True,
    )
    assert sandbox.run_code("1 +").error.name == "SyntaxError"
    assert sandbox.run_code("final_answer(1)").error.name == "NameError"
    assert sandbox.run_code("def final_answer(x): return x + 1\nfinal_answer(1)").text == "2"
    assert "not supported" in sandbox.run_code("%timeit 1").error.value


def test_output_streams_and_a_disconnect_interrupts(create):
    sandbox, seen = create(), []
    sandbox.run_code("keep = 1")
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("print('started')\nwhile True: pass", on_stdout=seen.append, timeout=3)
    assert "".join(message.line for message in seen) == "started\n"
    assert sandbox.run_code("keep", timeout=10).text == "1"


def test_contexts_share_files_and_run_side_by_side(create):
    sandbox = create()
    sandbox.files.make_dir("sub")
    other = sandbox.create_code_context(cwd="/home/user/sub")
    sandbox.run_code("x = 1")
    assert sandbox.run_code("x", context=other).error.name == "NameError"
    wait = "import os, time\nwhile not os.path.exists('sub/go'): time.sleep(0.01)\n'seen'"
    waiter = threading.Thread(target=lambda: seen.append(sandbox.run_code(wait).text))
    seen = []
    waiter.start()
    sandbox.run_code("y = 2; open('go', 'w').close(); print('mine')", context=other)
    waiter.join()
    assert seen == ["seen"]

    default, listed = sandbox.list_code_contexts()
    assert (listed.id, listed.cwd) == (other.id, "/home/user/sub")
    for context, name in ((other, "y"), (default, "x")):
        sandbox.restart_code_context(context)
        assert sandbox.run_code(name, context=context).error.name == "NameError"
    assert sandbox.run_code("import os; os.listdir()", context=other).text == "['go']"
    sandbox.remove_code_context(other)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=other)
    assert sandbox.files.exists("sub/go")


def test_files(create):
    sandbox = create()
    files = sandbox.files
    assert files.write("d/é t.txt", "héllo").path == "/home/user/d/é t.txt"
    files.write_files(
        [
            {"path": "/home/user/d/e/b.bin", "data": b"\0\xff"},
            {"path": "c", "data": io.BytesIO(b"c")},
        ]
    )
    files.write("zipped", b"z" * 100_000, gzip=True, use_octet_stream=True)
    assert (files.read("/home/user/d/é t.txt"), files.read("d/e/b.bin", format="bytes")) == (
        "héllo",
        b"\0\xff",
    )
    assert sandbox.run_code("open('c').read(), len(open('zipped').read())").text == "('c', 100000)"
    assert [(e.path, e.type.value) for e in files.list("d", depth=2)] == [
        ("/home/user/d/e", "dir"), ("/home/user/d/e/b.bin", "file"), ("/home/user/d/é t.txt", "file")]  # fmt: skip
    assert (files.get_info("c").size, files.make_dir("m/n"), files.make_dir("m/n")) == (
        1,
        True,
        False,
    )
    assert files.rename("c", "m/o/c").name == "c"
    files.remove("d")
    files.remove("d")
    assert (files.exists("d"), files.exists("m/o/c")) == (False, True)
    with pytest.raises(e2b.NotFoundException):
        files.read("missing")
    for outside in ("/etc/passwd", "../../etc/passwd"):
        with pytest.raises(e2b.InvalidArgumentException, match="outside"):
            files.read(outside)
    if create.template != "local":
        files.write("/tmp/t", "t")
        assert (
            sandbox.run_code("open('/tmp/t').read() + open('/home/user/m/o/c').read()").text == "tc"
        )


def test_files_work_while_a_cell_runs(create):
    sandbox = create()
    code = "import os\nprint('waiting')\nwhile not os.path.exists('go'): pass\n'done'"
    assert sandbox.run_code(code, on_stdout=lambda _: sandbox.files.write("go", "")).text == "done"


def test_signed_urls(wasm):
    assert httpx.post(wasm.upload_url("a.txt"), files={"file": ("other", b"up")}).status_code == 200
    assert httpx.get(wasm.download_url("a.txt", use_signature_expiration=60)).text == "up"
    assert httpx.get(wasm.download_url("a.txt").replace("a.txt", "b.txt")).status_code == 401
    assert httpx.get(wasm.download_url("a.txt", use_signature_expiration=-5)).status_code == 401
    assert httpx.post(wasm.download_url("a.txt"), content=b"x").status_code == 401


def test_commands(create):
    sandbox = create(envs={"A": "a"})
    if create.template == "wasm":
        with pytest.raises(e2b.SandboxException, match="not supported"):
            sandbox.commands.run("true")
        return
    sandbox.files.write("d/f", "text")
    result = sandbox.commands.run("cat f; echo $A$B >&2", cwd="/home/user/d", envs={"B": "b"})
    assert (result.stdout, result.stderr, result.exit_code) == ("text", "ab\n", 0)
    assert sandbox.run_code("name = 'f'\n!echo $(cat d/{name} d/$name) $A").logs.stdout == [
        "texttext a\n"
    ]
    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("exit 3")
    assert failed.value.exit_code == 3

    cat = sandbox.commands.run("cat", background=True, stdin=True)
    sleeper = sandbox.commands.run("sleep 1000", background=True)
    assert {each.pid for each in sandbox.commands.list()} == {cat.pid, sleeper.pid}
    assert sandbox.run_code("1 + 1").text == "2"
    sandbox.commands.send_stdin(cat.pid, "in")
    sandbox.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "in"
    again = sandbox.commands.connect(sleeper.pid)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException):
        again.wait()
    with pytest.raises(e2b.SandboxException):
        sandbox.commands.run("sleep 1000", timeout=1)
    until(lambda: not sandbox.commands.list())


def test_rich_results(daemon):
    with Sandbox.create("science", **daemon.sdk()) as sandbox:
        frame = sandbox.run_code("import pandas as pd\npd.DataFrame({'a': [1, None]})").results[0]
        assert (frame.data, "<table" in frame.html) == ({"a": [1.0, None]}, True)
        for _ in range(2):
            plot = "%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])\nlen(plt.gca().lines)"
            figure, lines = sandbox.run_code(plot).results
            assert (figure.is_main_result, base64.b64decode(figure.png)[:4], lines.text) == (
                False,
                b"\x89PNG",
                "1",
            )


def test_pip_goes_to_the_installer_where_the_template_allows(wasm):
    other = wasm.create_code_context()
    assert wasm.run_code("%pip install -q tabulate\nimport tabulate").error is None
    assert wasm.run_code("import tabulate", context=other).error is None
    assert "does not allow installing `six`" in wasm.run_code("!pip install six").error.value
    assert "not a requirement" in wasm.run_code("!pip install --index-url=x tabulate").error.value


def test_info_listing_timeouts_and_metrics(daemon):
    sdk, labels = daemon.sdk(), {"a b": "c&d=é"}
    made = [Sandbox.create(metadata=labels, timeout=60, **sdk) for _ in range(5)]
    pages = Sandbox.list(query=e2b.SandboxQuery(metadata=labels), limit=2, **sdk)
    listed = [each.sandbox_id for _ in range(3) for each in pages.next_items()]
    assert (listed, pages.has_next) == ([each.sandbox_id for each in reversed(made)], False)

    sandbox = Sandbox.connect(made[0].sandbox_id, timeout=100, **sdk)
    info = sandbox.get_info()
    assert (info.metadata, info.state.value, info.memory_mb) == (labels, "running", 1024)
    assert 99 <= (info.end_at - info.started_at).total_seconds() < 130
    sandbox.run_code("big = bytearray(50 << 20); open('f', 'w').write('x' * 1000)")
    (metric,) = sandbox.get_metrics()
    assert (metric.mem_used > 50 << 20, metric.disk_used) == (True, 1000)

    sandbox.set_timeout(1)
    until(lambda: not sandbox.is_running())
    with pytest.raises(e2b.NotFoundException):
        sandbox.get_info()
    assert [each.kill() for each in made] == [False, True, True, True, True]


def test_the_rest_is_refused_in_words(daemon, wasm):
    refused = [
        lambda: wasm.run_code("1", language="javascript"),
        lambda: wasm.files.watch_dir("."),
        lambda: wasm.pty.create(e2b.PtySize(10, 10)),
        lambda: Sandbox.create(network={"deny_out": ["192.0.2.0/24"]}, **daemon.sdk()),
    ]
    for call in refused:
        with pytest.raises(e2b.SandboxException, match="not supported by sandboxd"):
            call()
    with pytest.raises(e2b.SandboxException, match="there is: local, science, wasm"):
        Sandbox.create("nope", **daemon.sdk())
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(**daemon.sdk("e2b_00"))


def test_pause_resume_fork_and_snapshots(create):
    sandbox = create(envs={"A": "a"})
    other = sandbox.create_code_context()
    sandbox.run_code(
        "import os\nclass P:\n    n = 1\ndef f(): return P.n + len(items)\nitems = [1]"
    )
    sandbox.run_code("second = 2", context=other)
    sandbox.files.write("d/f", "kept")
    check = "f(), open('d/f').read(), os.environ['A']"

    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert sandbox.get_info().state.value == "paused"
    paused = Sandbox.list(query=e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED]), **create.sdk)
    assert sandbox.sandbox_id in [each.sandbox_id for each in paused.next_items()]
    sandbox.connect()
    assert (sandbox.run_code(check).text, sandbox.run_code("second", context=other).text) == (
        "(2, 'kept', 'a')",
        "2",
    )

    snapshot = sandbox.create_snapshot()
    assert [each.snapshot_id for each in sandbox.list_snapshots().next_items()] == [
        snapshot.snapshot_id
    ]
    copies = [*sandbox.fork(count=2), Sandbox.create(snapshot.snapshot_id, **create.sdk)]
    sandbox.run_code("items.append(2); open('d/f', 'w').close()")
    for copy in copies:
        assert (copy.run_code(check).text, copy.run_code("second", context=other).text) == (
            "(2, 'kept', 'a')",
            "2",
        )
        copy.kill()
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id, **create.sdk) for _ in range(2)] == [
        True,
        False,
    ]
    assert (sandbox.pause(), sandbox.kill(), sandbox.kill()) == (True, True, False)


def test_a_pause_names_what_it_cannot_save(daemon, wasm):
    code = "numbers = (n for n in range(3)); keep = 1"
    wasm.run_code(code)
    with pytest.raises(e2b.SandboxException, match=r"`numbers` \(it is a generator\)"):
        wasm.pause()
    assert wasm.run_code("next(numbers)").text == "0"

    with Sandbox.create(metadata={"skip_unsaveable": "true"}, **daemon.sdk()) as sandbox:
        sandbox.run_code(code)
        sandbox.pause()
        after = sandbox.connect().run_code("keep")
        assert (after.text, "`numbers`" in after.logs.stderr[0]) == ("1", True)


def test_a_sandbox_can_pause_at_its_timeout_and_resume_on_use(daemon):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    with Sandbox.create(lifecycle=lifecycle, **daemon.sdk()) as sandbox:
        sandbox.run_code("x = 5")
        sandbox.set_timeout(1)
        until(lambda: sandbox.get_info().state.value == "paused")
        assert sandbox.run_code("x").text == "5"


def test_the_files_outlive_variables_that_cannot_be_saved_or_loaded(daemon):
    unloadable = "open('gone.py', 'w').close(); import gone, os; os.remove('gone.py')"
    fatal = "import os\nclass Fatal:\n    def __reduce__(self): os._exit(1)\nfatal = Fatal()"
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    for code, news in [(unloadable, "did not load"), (fatal, "could not be saved")]:
        with Sandbox.create("local", lifecycle=lifecycle, **daemon.sdk()) as sandbox:
            sandbox.files.write("kept", "text")
            assert sandbox.run_code(code).error is None
            context = sandbox.create_code_context(cwd="own")
            assert sandbox.run_code(code.replace("gone", "went"), context=context).error is None
            sandbox.commands.run("while :; do touch churn; rm churn; done", background=True)
            sandbox.set_timeout(0)
            until(lambda: sandbox.get_info().state.value == "paused")
            after = sandbox.run_code("open('kept').read()")
            assert (after.text, news in after.logs.stderr[0]) == ("text", True)
            after = sandbox.run_code("open('../kept').read()", context=context)
            assert (after.text, news in after.logs.stderr[0]) == ("text", True)


def test_the_async_sdk(daemon):
    async def job(number):
        async with await AsyncSandbox.create("local", **daemon.sdk()) as sandbox:
            await sandbox.files.write("n", str(number))
            assert (await sandbox.commands.run("cat n")).stdout == str(number)
            slow = asyncio.ensure_future(sandbox.run_code("while True: pass"))
            await asyncio.sleep(0.3)
            slow.cancel()
            return (await sandbox.run_code("int(open('n').read()) * 2")).text

    async def jobs():
        return await asyncio.gather(*map(job, range(3)))

    assert asyncio.run(jobs()) == ["0", "2", "4"]


def test_smolagents_own_e2b_executor(daemon):
    steps = [
        "facts = lookup(city)\nprint(len(facts))",
        "from PIL import Image\nfinal_answer(Image.effect_noise((300, 200), 50))",
    ]
    options = {"template": "local", **daemon.sdk()}
    with CodeAgent(
        [lookup], Scripted(*steps), executor_type="e2b", executor_kwargs=options, verbosity_level=-1
    ) as agent:
        answer = agent.run("task", additional_args={"city": "Oslo"})
    assert (answer.to_raw().size, [step.error for step in agent.memory.steps[1:]]) == (
        (300, 200),
        [None, None],
    )
