"""Lays out the guest's heap so that a sandbox writes to as few shared pages as it can."""

import array
import gc
import linecache
import sys
from types import CodeType
from typing import Any

from pinfold_kernel import wire
from pinfold_kernel.kernel import Kernel
from pinfold_kernel.protocol import OUTPUT, RETURN

_KEPT: list[Any] = []
_MAX_PLUGS = 50_000
# Heap in which a small sandbox's objects lie together, on pages that stay in place for the next.
_FREE_ROOM = 2 << 20
_WARM_UP_STEPS = (
    "x = [1, 'two', {3: 4.0}]",
    f"print(x, len(x)); {OUTPUT} = tool(x, key=1)",
    f"import math, json; {OUTPUT} = math.sqrt(sum(i * i for i in range(9)))",
)


class _Rehearsal:
    """A transport with nobody at the other end."""

    def send(self, _kind: int, _call: int, _body: bytes, /) -> None:
        pass

    def ask(self, _body: bytes, /) -> bytes:
        return wire.dumps((RETURN, [1, "two"]))


def rehearse(rounds: int) -> None:
    """Runs a kernel through its usual paths, so that CPython specialises their bytecode."""
    kernel = Kernel(_Rehearsal())
    requests: list[tuple[Any, ...]] = [
        ("configure", {}, None, True, False),
        ("set_tools", {"tool": None}),
        ("set_variable", "y", 1),
        *(("run", 1, step, step, False, (1 << 20,) * 3) for step in _WARM_UP_STEPS),
    ]
    for request in requests * rounds:
        kernel.handle(wire.dumps(request))
    linecache.clearcache()


def live_objects() -> bytes:
    """Returns the address of every live object, for the host to make immortal.

    Using an immortal object does not write its reference count, so its page stays shared.
    """
    gc.collect()
    seen: dict[int, Any] = {}
    pending = [sys.modules, *gc.get_objects()]
    while pending:
        each = pending.pop()
        if id(each) in seen or each is seen or each is pending:
            continue
        seen[id(each)] = each
        pending += gc.get_referents(each)
        if type(each) is dict:
            pending += each  # string keys are not reported as referents
        elif type(each) is CodeType:
            pending += (each.co_consts, each.co_names, each.co_name, each.co_qualname)
    _KEPT.append(list(seen.values()))
    return array.array("I", seen).tobytes()


def plug_holes() -> None:
    """Fills the heap's free gaps, so that a sandbox's own objects lie together on a few pages."""
    gc.collect()
    gc.freeze()
    plugs: list[Any] = [None] * _MAX_PLUGS
    room = bytes(_FREE_ROOM)
    count = 0
    for size in (1 << 16, 1 << 13, 1 << 10, 200, 100, 40, 24, 8, 0):
        while count < _MAX_PLUGS and id(plug := bytes(size) or object()) < id(room):
            plugs[count] = plug
            count += 1
    _KEPT.append(plugs)
    gc.freeze()
