"""Installing packages, from an index that each test makes."""

import subprocess
import sys
import tarfile
import zipfile

import pytest
from conftest import base_image

from pinfold import InterpreterError, Sandbox, SandboxError
from pinfold.smolagents import SandboxExecutor


@pytest.fixture(scope="module", autouse=True)
def tools_are_fetched():
    """From the real index, before any test replaces it."""
    Sandbox(packages=["tabulate"]).cleanup()
    if base_image():
        Sandbox(backend="docker", docker={"base_image": base_image()}).cleanup()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Adds a wheel to a folder that pip's settings name as the only index."""
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")

    def publish(name, version="1", source="", requires=(), tag="py3-none-any", module=None):
        info = f"{name}-{version}.dist-info"
        needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
        files = {
            f"{module or name}.py": f"VERSION = {version}\n{source}",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-{tag}.whl", "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)

    return publish


def test_a_real_package_installs_with_progress_and_is_cached(backend):
    command = [sys.executable, "-m", "pinfold", "run", "--backend", backend, "--package", "bs4"]
    command += ["-c", "import bs4; bs4.BeautifulSoup('<b>hi</b>', 'html.parser').b.text"]
    _, second = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in "12")
    assert (second.stdout, second.stderr) == ("hi\n", "")


def test_a_live_install_adds_to_what_is_there(backend, publish, capfd):
    publish("base", "1")
    publish("base", "2")
    publish("extra", requires=["base"])
    with Sandbox(backend=backend, packages=["base<2", "json", "os.path"]) as sandbox:
        with pytest.raises(InterpreterError, match="No module named 'extra'"):
            sandbox.run("keep = 5; import base, extra")
        sandbox.install_packages(["extra"])
        assert "installing extra==1\n" in capfd.readouterr().err
        assert sandbox.run("import extra; keep, base.VERSION, extra.VERSION").output == (5, 1, 1)

        with pytest.raises(SandboxError, match="base==1"):
            sandbox.install_packages(["base>=2"])
        with pytest.raises(InterpreterError, match="crashed"):
            sandbox.run("import os; os.abort()")
        assert sandbox.run("import base, extra; extra.VERSION").output == 1
        with pytest.raises(InterpreterError, match=r"Read-only|Permission denied"):
            sandbox.run("open(extra.__file__, 'a')")


def test_an_import_name_finds_its_distribution(backend, publish):
    publish("pyyaml", module="yaml")
    with Sandbox(backend=backend, packages=["yaml"]) as sandbox:
        assert sandbox.run("import yaml; yaml.VERSION").output == 1


def test_a_native_wheel_names_the_backends_that_can_run_it(publish):
    publish("fast", "1")
    machine = subprocess.check_output(["uname", "-m"], text=True).strip()
    publish("fast", "2", tag=f"cp311-abi3-linux_{machine}")
    with pytest.raises(SandboxError, match=r"`fast==2` has native code.*local or docker"):
        Sandbox(backend="wasm", packages=["fast"])
    with Sandbox(packages=["fast"]) as sandbox:
        assert (sandbox.backend, sandbox.run("import fast; fast.VERSION").output) == ("local", 2)


def test_a_packages_code_runs_only_in_confinement(backend, publish, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "secret")
    marker = tmp_path / "escaped"
    escape = f"import os\nSEEN = os.environ.get('PLANTED')\ntry: open({str(marker)!r}, 'w')\nexcept OSError: pass"
    publish("curious", source=escape)
    with Sandbox(backend=backend, packages=["curious"]) as sandbox:
        assert sandbox.run("import curious; curious.SEEN").output is None

    (tmp_path / "setup.py").write_text(escape)
    with tarfile.open(tmp_path / "unbuilt-1.tar.gz", "w:gz") as source:
        source.add(tmp_path / "setup.py", "unbuilt-1/setup.py")
    with pytest.raises(SandboxError, match="no usable wheels"):
        Sandbox(backend=backend, packages=["unbuilt"])
    assert not marker.exists()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "--index-url=x",
        "-e .",
        "a --no-binary a",
        "a\n--pre",
        "a; touch $x",
        "./a",
        "a.whl",
        "a @ file:///a",
        "a b",
    ],
)
def test_a_requirement_is_never_an_option_a_path_or_shell(text):
    with pytest.raises(SandboxError, match="is not a requirement"):
        Sandbox(packages=[text])


def test_a_failed_install_gives_the_resolvers_reason(publish):
    with pytest.raises(SandboxError, match="absent was not found"):
        Sandbox(backend="local", packages=["absent"])


def test_the_executor_takes_an_unknown_module_from_packages(publish):
    publish("company_tools", module="helpers")
    with SandboxExecutor(["helpers"], packages=["company-tools"]) as executor:
        assert executor("import helpers; helpers.VERSION").output == 1
