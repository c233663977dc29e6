"""A bounded load that knows what was acknowledged, and checks afterwards that it is all there."""

import ast
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from .shell import wait_until

SANDBOXES_PER_CLIENT = 6
MAX_ROUNDS = 500
PAUSE = 0.25

# The sleep keeps some steps running whenever a signal comes.
ROUND = """
variable_{n} = [{n}]
def function_{n}():
    return variable_{n}[0]
class Class_{n}:
    def method(self):
        return function_{n}()
instance_{n} = Class_{n}()
with open("written-{n}", "w") as file:
    file.write("{n}")
del file
time.sleep(0.05)
rounds.append({n})
len(rounds)
"""
AUDIT = """
def audit(n):
    names = globals()
    return [
        names[f"variable_{n}"][0],
        names[f"function_{n}"](),
        names[f"Class_{n}"]().method(),
        isinstance(names[f"instance_{n}"], names[f"Class_{n}"]) and n,
        int(open(f"written-{n}").read()),
        int(open(f"uploaded-{n}").read()),
    ]
[audit(n) for n in rounds]
"""


@contextlib.contextmanager
def load(service):
    """Keeps sandboxes busy during the block. No request may fail, be lost or run twice."""
    clients = [kind(service) for kind in (_E2b, _Pinfold) for _ in range(SANDBOXES_PER_CLIENT)]
    stop = threading.Event()
    with ThreadPoolExecutor(len(clients)) as pool:
        workers = [pool.submit(client.work, stop) for client in clients]

        def advance():
            """Waits until every sandbox has had another round."""
            goals = [(client, client.rounds + 1) for client in clients]

            def reached():
                for worker in filter(lambda worker: worker.done(), workers):
                    worker.result()
                return all(client.rounds >= goal for client, goal in goals)

            wait_until("every sandbox has had another round", reached)
            return sum(client.rounds for client in clients)

        try:
            advance()
            yield advance
            advance()
        finally:
            stop.set()
    for client, worker in zip(clients, workers, strict=True):
        worker.result()
        assert client.evaluate(AUDIT) == [[n] * 6 for n in range(client.rounds)]
        client.close()


class _Client:
    rounds = 0

    def work(self, stop):
        self.evaluate("import time; rounds = []; 0")
        for n in range(MAX_ROUNDS):
            self.upload(f"uploaded-{n}", str(n).encode())
            # A stale copy of the sandbox would count fewer, and a repeated step more.
            assert self.evaluate(ROUND.format(n=n)) == n + 1
            self.rounds += 1
            if stop.wait(PAUSE):
                return
        raise AssertionError("the load ran out before the test did")


class _E2b(_Client):
    def __init__(self, service):
        self._sandbox = service.e2b()
        self.upload = self._sandbox.files.write
        self.close = self._sandbox.kill

    def evaluate(self, code):
        execution = self._sandbox.run_code(code, timeout=60)
        assert execution.error is None
        return ast.literal_eval(execution.text)


class _Pinfold(_Client):
    def __init__(self, service):
        self._sandbox = service.pinfold()
        self.upload = self._sandbox.write_file
        self.close = self._sandbox.cleanup

    def evaluate(self, code):
        return self._sandbox.run(code).output
