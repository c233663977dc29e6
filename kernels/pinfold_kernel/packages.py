"""Makes the packages that the host has installed importable."""

import importlib
import importlib.util
import site
import sys


def add_folder(folder: str) -> None:
    """Puts it ahead of all other packages, but after the standard library."""
    before = list(sys.path)
    site.addsitedir(folder)  # it also follows `.pth` files
    added = [path for path in sys.path if path not in before]
    first = next((i for i, path in enumerate(before) if not _is_standard(path)), len(before))
    sys.path[:] = before[:first] + added + before[first:]
    importlib.invalidate_caches()


def has(module: str) -> bool:
    """Whether a top-level module can be imported. It is not imported."""
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _is_standard(path: str) -> bool:
    return path.startswith(sys.base_prefix + "/lib") and "-packages" not in path
