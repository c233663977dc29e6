"""Entry point of the Wasm guest. Its top level runs once, while the guest is built."""

import importlib
import os
import sys
from collections.abc import Callable

import wit_world

import pinfold_gaps
import pinfold_image
import pinfold_random
import pinfold_stdlib
from pinfold_kernel.kernel import Kernel
from pinfold_kernel.protocol import DONE

# Imported ahead, these cost a sandbox neither time nor private memory.
PRELOADED = """
    abc array ast asyncio base64 bisect calendar cmath collections concurrent.futures contextlib
    copy csv dataclasses datetime decimal difflib enum fractions functools glob hashlib heapq
    html html.parser inspect io itertools json logging math operator pathlib pprint queue random
    re shutil sqlite3 stat statistics string struct tempfile textwrap time traceback typing
    unicodedata urllib.parse uuid warnings xml.etree.ElementTree zoneinfo _strptime
    encodings.ascii encodings.cp1252 encodings.latin_1 encodings.utf_8_sig pinfold_kernel.state
"""

pinfold_stdlib.embed()
pinfold_gaps.close()
for name in PRELOADED.split():
    importlib.import_module(name)


class WitWorld(wit_world.WitWorld):  # type: ignore[misc]
    def handle(self, request: bytes) -> tuple[int, bytes]:
        if len(request) <= _LONGEST_CHORE and request in _CHORES:
            return DONE, _CHORES[request]() or b""
        return _kernel.handle(request)


def _start_kernel() -> bytes:
    global _kernel
    os.environ.clear()
    os.environ.update(HOME="/tmp", USER="sandbox")
    os.chdir("/workspace")
    sys.path.clear()
    sys.path_importer_cache.clear()
    pinfold_image.rehearse(100)
    _kernel = Kernel(wit_world)
    sys.path.append("")
    pinfold_random.hide_until_imported()
    return pinfold_image.live_objects()


def _compile_packages() -> None:
    unchecked = importlib.import_module("py_compile").PycInvalidationMode.UNCHECKED_HASH
    compileall = importlib.import_module("compileall")
    compileall.compile_dir("/packages", quiet=2, invalidation_mode=unchecked)


# What the backend itself asks for. The first two come before it takes the image. "warm" touches
# the pages that an instance's first user will need.
_CHORES: dict[bytes, Callable[[], bytes | None]] = {
    b"start": _start_kernel,
    b"settle": pinfold_image.plug_holes,
    b"compile": _compile_packages,
    b"warm": lambda: pinfold_image.rehearse(1),
}
_LONGEST_CHORE = max(map(len, _CHORES))
_kernel: Kernel
