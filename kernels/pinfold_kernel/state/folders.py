"""The working folder and the import path, as far as they are inside the workspace."""

import contextlib
import os
import sys
from pathlib import Path

from .format import Call, Load, builder


def capture(workspace: str) -> Call:
    def inside(path: str) -> str | None:
        absolute = Path(os.path.abspath(path))
        return str(absolute.relative_to(workspace)) if absolute.is_relative_to(workspace) else None

    working, imports = None, []
    with contextlib.suppress(OSError):  # the working folder may have been deleted
        working = inside(".")
        imports = [inside(path) for path in sys.path if path and isinstance(path, str)]
    return Call(build_folders, working, [path for path in imports if path])


@builder("folders")
def build_folders(load: Load, working: str | None, imports: list[str]) -> None:
    paths = (os.path.normpath(os.path.join(load.scope.workspace, path)) for path in imports)
    sys.path[:0] = [path for path in paths if path not in sys.path]
    if working is not None:
        with contextlib.suppress(OSError):  # a mount that this sandbox lacks
            os.chdir(os.path.join(load.scope.workspace, working))
