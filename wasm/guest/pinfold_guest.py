"""Entry point of the Wasm guest. Its top level runs once, while the guest is built."""

import importlib
import os
import sys

import wit_world
from pinfold_kernel.kernel import Kernel
from pinfold_kernel.protocol import DONE

import pinfold_gaps
import pinfold_image
import pinfold_stdlib

# Imported ahead, these cost a sandbox neither time nor private memory.
PRELOADED = """
    abc array ast asyncio base64 bisect calendar cmath collections concurrent.futures contextlib
    copy csv dataclasses datetime decimal difflib enum fractions functools glob hashlib heapq
    html html.parser inspect io itertools json logging math operator pathlib pprint queue random
    re shutil sqlite3 stat statistics string struct tempfile textwrap time traceback typing
    unicodedata urllib.parse uuid warnings xml.etree.ElementTree zoneinfo _strptime
    encodings.ascii encodings.cp1252 encodings.latin_1 encodings.utf_8_sig
"""

pinfold_stdlib.embed()
pinfold_gaps.close()
for name in PRELOADED.split():
    importlib.import_module(name)


class WitWorld(wit_world.WitWorld):  # type: ignore[misc]
    _kernel: Kernel | None = None

    def handle(self, request: bytes) -> None:
        kind, body = self._kernel.handle(request) if self._kernel else (DONE, self._prepare())
        wit_world.send(kind, 0, body)

    def _prepare(self) -> bytes:
        """Answers the first request, after which the host takes the image."""
        os.environ.clear()
        os.chdir("/workspace")
        sys.path[:] = [""]
        sys.path_importer_cache.clear()
        pinfold_image.warm_up()
        self._kernel = Kernel(wit_world)
        return pinfold_image.freeze()
