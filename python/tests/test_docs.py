"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import KEY

from pinfold import Sandbox

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the examples about agents take for granted.
AGENT = "import smolagents; tools, model = [], smolagents.Model()\n"


def blocks(language):
    found = [
        pytest.param(page.name, code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]
    assert found
    return found


@pytest.mark.parametrize(("page", "code"), blocks("python"))
def test_a_python_example(page, code, daemon, tmp_path, monkeypatch):
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "PINFOLD_SANDBOXD_URL"):
        monkeypatch.setenv(name, daemon.url)
    for name in ("E2B_API_KEY", "PINFOLD_SANDBOXD_API_KEY"):
        monkeypatch.setenv(name, KEY)
    script = AGENT * ("CodeAgent" in code) + code
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    if page == "README.md" and printed:
        assert f"```text\n{printed}```" in (ROOT / page).read_text()


@pytest.mark.parametrize(("page", "text"), blocks("toml"))
def test_a_config_example(page, text, start_daemon, tmp_path):
    (tmp_path / "research.key").write_text("e2b_aa\n")
    if page == "sandboxd.md":
        daemon = start_daemon(text.replace("research.key", str(tmp_path / "research.key")))
        assert (
            daemon.http("e2b_aa").post("/v2/sandboxes", json={"templateID": "data"}).status_code
            == 201
        )
        return
    for folder in ("data", "results"):
        (tmp_path / folder).mkdir()
    (tmp_path / "pinfold.toml").write_text(text)
    with Sandbox(config=tmp_path / "pinfold.toml") as sandbox:
        assert sandbox.run("1").output == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_what_they_name(page):
    for label, path, anchor in re.findall(
        r"\[([^]]+)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
        if page.name == "security.md" and re.fullmatch(r"`\w+`", label):
            assert re.search(rf"(fn|def) {label.strip('`')}\(", target.read_text()), label
