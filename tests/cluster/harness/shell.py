"""Running commands and waiting, always with a time limit."""

import json
import subprocess
import time


class CommandError(Exception):
    pass


def run(*command, timeout=150, **options):
    """The command's output. If it fails, the error has all that it printed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    if done.returncode:
        raise CommandError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def wait_until(what, condition, timeout=60, period=0.05):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s until {what}")
        time.sleep(period)


def inspect(container):
    return json.loads(run("docker", "container", "inspect", container))[0]


class Stopwatch:
    def __enter__(self):
        self._started = time.monotonic()
        return self

    def __exit__(self, *_):
        self.seconds = time.monotonic() - self._started
