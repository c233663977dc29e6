"""Gives a copy of a sandbox its own random numbers, unless the code has seeded them."""

import functools
import random
import sys
from typing import Any

_seed, _setstate = random.seed, random.setstate
_is_seeded = False


@functools.wraps(_seed)
def _noting_seed(a: Any = None, version: int = 2) -> None:
    global _is_seeded
    _seed(a, version)
    _is_seeded = a is not None


@functools.wraps(_setstate)
def _noting_setstate(state: Any) -> None:
    global _is_seeded
    _setstate(state)
    _is_seeded = True


vars(random).update(seed=_noting_seed, setstate=_noting_setstate)
for _wrapper in (_noting_seed, _noting_setstate):
    _wrapper.__qualname__ = _wrapper.__name__  # by which pickle finds it


def reseed() -> None:
    if not _is_seeded and "random" in sys.modules:
        _seed()


def reseed_numpy() -> None:
    """Not by `numpy.random.seed()`, after which it would look seeded."""
    if numpy_random := sys.modules.get("numpy.random"):
        if hasattr(numpy_random, "set_bit_generator"):
            numpy_random.set_bit_generator(numpy_random.MT19937())
        else:
            numpy_random.seed()


def capture() -> dict[str, Any]:
    """The state of each global generator that the code has seeded, as JSON can hold it."""
    seeded: dict[str, Any] = {"random": random.getstate()} if _is_seeded else {}
    numpy_random: Any = sys.modules.get("numpy.random")
    # `numpy.random.seed` drops the generator's seed sequence.
    if numpy_random and numpy_random.mtrand._rand._bit_generator._seed_seq is None:
        name, keys, *rest = numpy_random.get_state()
        seeded["numpy"] = [name, keys.tolist(), *rest]
    return seeded


def restore(seeded: dict[str, Any]) -> None:
    if state := seeded.get("random"):
        __import__("random").setstate((state[0], tuple(state[1]), state[2]))
    if state := seeded.get("numpy"):
        numpy_random = __import__("numpy.random").random
        numpy_random.seed(0)
        numpy_random.set_state(tuple(state))
