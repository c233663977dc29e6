"""maturin's build backend, plus `pinfold` and `sandboxd` as native programs.

maturin puts either an extension module or programs in a wheel. On its own it would install the
command as a Python script, which takes several times as long to start as the whole of a run.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import maturin

build_editable = maturin.build_editable
build_sdist = maturin.build_sdist
get_requires_for_build_editable = maturin.get_requires_for_build_editable
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    name: str = maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    arguments = maturin.get_maturin_pep517_args(config_settings)
    profile = arguments[arguments.index("--profile") + 1] if "--profile" in arguments else "release"
    with tempfile.TemporaryDirectory() as scratch:
        _wheel("unpack", Path(wheel_directory, name), "--dest", scratch)
        (root,) = Path(scratch).iterdir()
        (root / f"{root.name}.dist-info" / "entry_points.txt").unlink()
        scripts = root / f"{root.name}.data" / "scripts"
        scripts.mkdir(parents=True)
        for program in _build_programs(profile):
            shutil.copy(program, scripts)
        _wheel("pack", root, "--dest-dir", wheel_directory)
    return name


def _build_programs(profile: str) -> list[str]:
    command = ["cargo", "build", "--workspace", "--bins", "--profile", profile]
    output = subprocess.check_output([*command, "--message-format", "json-render-diagnostics"])
    return [path for line in output.splitlines() if (path := json.loads(line).get("executable"))]


def _wheel(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *arguments], check=True)
