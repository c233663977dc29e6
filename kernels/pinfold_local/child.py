"""One sandbox's process: confines itself further, then serves the host's requests."""

import asyncio  # noqa: F401  # loaded before the fork, as is what else most steps import
import json  # noqa: F401
import os
import random  # noqa: F401
import sys
import tempfile
import traceback
from typing import NoReturn

from pinfold_host.channel import Channel
from pinfold_host.loop import Loop
from pinfold_host.socket_stream import SocketStream
from pinfold_kernel import randomness, wire
from pinfold_kernel.protocol import DONE

from . import confine, metadata


def live(
    loop: Loop, channel: int, stdout: int, stderr: int, ruleset: int | None = None
) -> NoReturn:
    try:
        os.setsid()
        loop.channel.open(SocketStream(channel), stdout, stderr)
        _settle(loop.channel, ruleset)
        loop.run()
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _settle(channel: Channel, ruleset: int | None) -> None:
    """No request for the kernel is read until this has succeeded."""
    channel.send(DONE, 0, wire.dumps(os.getpid()))
    setup = wire.loads(channel.next_request())
    confine.apply(ruleset, setup["filters"])
    os.chdir(setup["workspace"])
    sys.path.append("")
    os.environ.update(HOME=setup["temp"], TMPDIR=setup["temp"], MPLCONFIGDIR=setup["temp"])
    tempfile.tempdir = None
    # Python reseeds `random` after a fork, and numpy does not.
    randomness.reseed_numpy()
    metadata.forward(channel)
    channel.send(DONE, 0, wire.dumps(True))
