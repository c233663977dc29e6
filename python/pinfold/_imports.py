"""Finds the distributions behind authorized imports, without ever guessing at an index."""

import re
from importlib import metadata

from ._native import well_known_distribution


def requirements_for(modules: list[str], packages: list[str]) -> list[str]:
    """What to install for these top-level modules, besides the user's own `packages`."""
    named = {_canonical(package) for package in packages}
    on_host = metadata.packages_distributions()
    requirements = set()
    for module in modules:
        names = set(on_host.get(module, ()))
        known = well_known_distribution(module)
        if named & {_canonical(name) for name in (*names, known or module)}:
            continue
        pins = {pin for name in names if (pin := _pin(name))}
        requirements |= pins or ({known} if known else set())
    return sorted(requirements)


def _pin(name: str) -> str | None:
    """The host's version, so that values mean the same on both sides."""
    distribution = metadata.distribution(name)
    # Installed from a folder or a URL: an index's package of the same name could be anyone's.
    if distribution.read_text("direct_url.json") is not None:
        return None
    return f"{name}=={distribution.version.partition('+')[0]}"


def _canonical(requirement: str) -> str:
    name = re.split(r"[^\w.-]", requirement.strip())[0]
    return re.sub(r"[-_.]+", "-", well_known_distribution(name) or name).lower()
