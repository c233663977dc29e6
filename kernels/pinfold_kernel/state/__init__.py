"""Saves a namespace, and loads it in another sandbox, perhaps under another Python.

A state is one pickle of protocol 5, so objects that were shared stay shared. It holds a list of
calls that bind the variables one by one. Data and library objects are pickled as usual. The rest
is made by *builders*, which the pickle obtains from the only name of Pinfold's that it holds:
`pinfold_kernel.state.restore(tag)`.

Every later release must load it. So that name, and the tag and the parameters of each function
marked `@builder`, never change. To store something differently, add a tag.

It holds no bytecode. A function is the source of its top-level statement, which is compiled but
not run, and a class is its bases and its members. `foreign` has the one exception.

Loading runs whatever the pickle says, and so happens only inside a sandbox.
"""

from .format import LoadError, Scope, restore
from .loading import load
from .saving import dump

__all__ = ["LoadError", "Scope", "dump", "load", "restore"]
