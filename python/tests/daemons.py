"""A real `sandboxd` on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

KEY = "e2b_0123456789abcdef"
PROGRAMS = Path(sys.executable).parent


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Daemon:
    def __init__(self, folder, config="", key=KEY):
        self.folder, self.key, self.url = Path(folder), key, None
        (self.folder / "config.toml").write_text(config)
        (self.folder / "tmp").mkdir(exist_ok=True)
        self.env = {
            **os.environ,
            "PINFOLD_DATA_DIR": str(folder),
            "TMPDIR": f"{folder}/tmp",
            "PINFOLD_LOG": "pinfold=debug",
        }
        self.env |= {"PINFOLD_SANDBOXD_API_KEY": key or ""}
        self.start()

    def start(self):
        """At the same address as before, if it has run before."""
        address = self.url.removeprefix("http://") if self.url else "127.0.0.1:0"
        command = [
            PROGRAMS / "sandboxd",
            "--listen",
            address,
            "--log-json",
            "--config",
            self.folder / "config.toml",
        ]
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(command, env=self.env, stderr=log)
        until(lambda: self.process.poll() is not None or '"listening"' in self.log(), 600)
        assert self.process.poll() is None, self.log()
        (entry,) = (json.loads(line) for line in self.log().splitlines() if '"listening"' in line)
        self.url = f"http://{entry['address']}"

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(120)

    def log(self):
        return (self.folder / "log").read_text()

    def sdk(self, key=None):
        """The keywords that point E2B's SDK at it."""
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": key or self.key}

    def settings(self, **own):
        return {"backend": "sandboxd", "sandboxd": {"url": self.url, "api_key": self.key, **own}}

    def http(self, key=None):
        return httpx.Client(
            base_url=self.url, headers={"X-API-KEY": key or self.key}, timeout=30, trust_env=False
        )

    def metric(self, name):
        lines = httpx.get(f"{self.url}/metrics", trust_env=False).text.splitlines()
        return next(
            float(line.split()[1]) for line in lines if line.startswith(f"sandboxd_{name} ")
        )


def service_headers(grant):
    return {"E2b-Sandbox-Id": grant["sandboxID"], "X-Access-Token": grant["envdAccessToken"]}
