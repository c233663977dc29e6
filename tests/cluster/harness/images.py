"""Builds `deploy/Dockerfile` as it is, on stand-ins for the public images that it names."""

import shutil
import sys
import tempfile
from pathlib import Path

import certifi

from . import PROGRAMS, ROOT, TOOLS
from .shell import run

LABEL = "pinfold.cluster-test=true"


def name(image):
    return f"pinfold-cluster-test/{image}"


def build_stand_ins():
    base = run(ROOT / "scripts/test-image", timeout=400).strip()
    with tempfile.TemporaryDirectory() as wheels:
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", wheels]
        run(*download, "pip")
        run(*download, "--requirement", ROOT / "wasm/requirements.txt")
        _stand_in("python", base, [*Path(wheels).iterdir(), certifi.where()])
    _stand_in("rust", base, [PROGRAMS / "pinfold", PROGRAMS / "sandboxd"])
    _stand_in("store", base, [TOOLS / "bin/weed"])
    _stand_in("pause", base, [])
    run("docker", "import", "--change", f"LABEL {LABEL}", TOOLS / "node.tar", name("node"))


def build_daemon():
    bases = {"RUST_IMAGE": name("rust"), "PYTHON_IMAGE": name("python")}
    _build("sandboxd", ROOT / "deploy/Dockerfile", ROOT, bases)


def remove():
    run("docker", "image", "prune", "--all", "--force", "--filter", f"label={LABEL}")


def _stand_in(image, base, files):
    with tempfile.TemporaryDirectory() as context:
        for file in files:
            shutil.copy(file, context)
        _build(image, ROOT / f"tests/cluster/images/{image}.Dockerfile", context, {"BASE": base})


def _build(image, dockerfile, context, arguments):
    options = [f"--file={dockerfile}", f"--tag={name(image)}", "--network=none", "--force-rm"]
    options += [f"--build-arg={key}={value}" for key, value in arguments.items()]
    run("docker", "build", *options, context, timeout=400)
