"""Describes an exception to the host, which words the message that the model reads."""

import itertools
import linecache
import traceback
from importlib import import_module
from types import FrameType
from typing import NamedTuple

from .policy import is_refusal
from .preview import encodable
from .stop import is_step_frame

_MAX_CHAIN = 5
_MAX_GROUP = 10
_MAX_REPEATS = 3
_MAX_HINT_KEYS = 2000


class Failure(NamedTuple):
    kind: str
    type_name: str
    message: str
    line: int = 0
    column: int = 0
    traceback: str = ""
    hint: str = ""


def of_compile(error: Exception) -> Failure:
    if isinstance(error, SyntaxError):
        line, column = max(error.lineno or 0, 0), max(error.offset or 0, 0)
        return Failure("syntax", type(error).__name__, encodable(error.msg), line, column)
    # CPython runs out of parser or compiler stack on source that is nested too deeply.
    return Failure("syntax", "SyntaxError", str(error) or "the code is nested too deeply")


def of_run(error: BaseException, filename: str, limit: int) -> Failure:
    """`filename` names the running step, and `limit` bounds each piece of text."""
    kind = "exception"
    if isinstance(error, MemoryError):
        kind = "memory"
    elif is_refusal(error):
        kind = "policy"
    frames = _step_frames(error)
    return Failure(
        kind,
        encodable(type(error).__name__),
        _message(error, limit),
        next((line for frame, line in frames if frame.f_code.co_filename == filename), 0),
        0,
        encodable("\n".join(_chain(error, limit, _MAX_CHAIN))),
        _hint(error, frames[-1][0]) if frames else "",
    )


def _step_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    walk = traceback.walk_tb(error.__traceback__)
    return [(frame, line or 0) for frame, line in walk if is_step_frame(frame)]


def _message(error: BaseException, limit: int) -> str:
    try:
        text = str(error)
    except Exception:
        text = "<str() of the exception failed>"
    # The host makes the exact cut. This one only keeps the frame small.
    return encodable(text if len(text) <= 2 * limit else text[:limit] + text[-limit:])


def _chain(error: BaseException, limit: int, links: int) -> list[str]:
    lines: list[str] = []
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None and links > 1:
        link = "That caused" if error.__cause__ else "Handling that raised"
        lines += [*_chain(earlier, limit, links - 1), "", f"{link} this exception:", ""]
    if frames := _step_frames(error):
        lines += ["Traceback (most recent call last):", *_frame_lines(frames)]
    lines.append(_summary(error, limit))
    notes = getattr(error, "__notes__", None)
    if isinstance(notes, list):
        lines += [note[:limit] for note in notes[:_MAX_GROUP] if isinstance(note, str)]
    if isinstance(error, BaseExceptionGroup):
        lines += [f"  + {_summary(inner, limit)}" for inner in error.exceptions[:_MAX_GROUP]]
    return lines


def _summary(error: BaseException, limit: int) -> str:
    return ": ".join(filter(None, (type(error).__name__, _message(error, limit))))


def _frame_lines(frames: list[tuple[FrameType, int]]) -> list[str]:
    lines = []
    places = ((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    for (filename, line, function), run in itertools.groupby(places):
        repeats = sum(1 for _ in run)
        entry = [f'  File "{filename}", line {line}, in {function}']
        if source := linecache.getline(filename, line).strip():
            entry.append(f"    {source[:500]}")
        lines += entry * min(repeats, _MAX_REPEATS)
        if repeats > _MAX_REPEATS:
            lines.append(f"  [Previous line repeated {repeats - _MAX_REPEATS} more times]")
    return lines


def _hint(error: BaseException, frame: FrameType) -> str:
    if type(error) is PermissionError and error.errno is not None:
        return (
            ". In this sandbox, write to the working directory. Other files, the network and "
            "processes need the settings `mounts`, `network` and `allow_subprocess`"
        )
    return _key_hint(error, frame)


def _key_hint(error: BaseException, frame: FrameType) -> str:
    """Suggests similar keys from the dicts that the failing code mentions."""
    if type(error) is not KeyError or len(error.args) != 1:
        return ""
    missing = error.args[0]
    if type(missing) is not str or len(missing) > 100:
        return ""
    code, scope = frame.f_code, frame.f_globals | dict(frame.f_locals)
    mentioned = (scope.get(name) for name in code.co_names + code.co_varnames)
    keys = (key for each in mentioned if type(each) is dict and missing not in each for key in each)
    names = {key for key in itertools.islice(keys, _MAX_HINT_KEYS) if type(key) is str}
    close = import_module("difflib").get_close_matches(missing, sorted(names))
    return f". Similar keys: {', '.join(map(repr, close))}" if close else ""
