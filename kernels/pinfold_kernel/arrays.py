"""numpy arrays and scalars, and PIL images, as their raw bytes."""

import io
import math
import pickle
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

Parts = tuple[Any, ...]

_MAX_EMPTY_EXTENT = 1 << 24


def split_numpy(value: Any) -> Parts | None:
    np = import_module("numpy")
    if isinstance(value, np.generic):
        return "scalar", np.asarray(value)
    if type(value) in (np.ndarray, np.memmap):
        return _split_array(np, value)
    if type(value).__name__ == "MaskedArray":
        return "masked_array", value.data, np.ma.getmaskarray(value)
    return None


def _split_array(np: Any, array: Any) -> Parts:
    shape = list(array.shape)
    if array.dtype.kind in "OT":  # objects, or numpy 2's strings
        return "array", array.dtype.kind, shape, array.ravel().tolist()
    if array.dtype.hasobject:
        raise TypeError("a structured array with object fields cannot cross; use `.tolist()`")
    flat = np.ascontiguousarray(array).reshape(-1)
    data = pickle.PickleBuffer(flat.view(np.uint8)) if array.nbytes else b""
    return "array", np.lib.format.dtype_to_descr(array.dtype), shape, data


def build_array(description: Any, shape: list[int], data: Any) -> Any:
    np = import_module("numpy")
    refuse_lazy([description, shape])
    if not isinstance(data, list | bytes | bytearray):
        raise ValueError("an array's data is neither bytes nor a list")
    if not data and math.prod(side or 1 for side in shape[:64]) > _MAX_EMPTY_EXTENT:
        raise ValueError("an empty array has too long a side")
    if isinstance(data, list):
        strings = description == "T" and hasattr(np.dtypes, "StringDType")
        objects = np.fromiter(data, object, len(data))
        return (objects.astype("T") if strings else objects).reshape(shape)
    dtype = np.lib.format.descr_to_dtype(description)
    # Either would let a few bytes stand for pointers, or for an endless number of items.
    if dtype.hasobject or dtype.itemsize == 0:
        if dtype.kind in "SU" and not shape:
            return np.array("", dtype.kind)
        raise ValueError(f"an array cannot have the type {dtype}")
    writable = data if isinstance(data, bytearray) else bytearray(data)
    return np.frombuffer(writable, dtype).reshape(shape)


def build_masked_array(data: Any, mask: Any) -> Any:
    refuse_lazy([data, mask])
    return import_module("numpy.ma").MaskedArray(data, mask)


def split_image(image: Any) -> Parts | None:
    """Pixels, not a PNG: the host then never runs an image decoder on a sandbox's bytes."""
    if not isinstance(image, import_module("PIL.Image").Image):
        return None
    palette = None
    if image.mode in ("P", "PA") and image.getpalette() is not None:
        palette = image.palette.mode, bytes(image.getpalette(image.palette.mode))
    transparency = image.info.get("transparency")
    return "image", image.mode, *image.size, image.tobytes(), palette, transparency


def build_image(
    mode: str, width: int, height: int, pixels: bytes, palette: Any, transparency: Any
) -> Any:
    # The image is allocated before its pixels are read. None has less than a bit for each.
    if max(width, 1) * max(height, 1) > 8 * len(pixels) + (1 << 16):
        raise ValueError("an image has fewer pixels than its size says")
    refuse_lazy(palette)
    image = import_module("PIL.Image").frombytes(mode, (width, height), pixels)
    if palette is not None:
        image.putpalette(palette[1], palette[0])
    if transparency is not None:
        image.info["transparency"] = transparency
    return image


def split_figure(figure: Any) -> Parts | None:
    if not isinstance(figure, import_module("matplotlib.figure").Figure):
        return None
    return split_image(import_module("PIL.Image").open(io.BytesIO(render(figure))))


def render(figure: Any) -> bytes:
    """A matplotlib figure as PNG, with any labels that lie outside its frame."""
    figure.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
    return png.getvalue()


def refuse_lazy(value: Any) -> None:
    """Given a range, a library would allocate all that those few bytes stand for."""
    if type(value).__name__ in ("range", "RangeIndex"):
        raise ValueError("a range stands where an array belongs")
    if isinstance(value, Mapping):
        value = value.items()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray):
        for item in () if hasattr(value, "dtype") else value:
            if type(item) is not str:
                refuse_lazy(item)


def size_hint(value: Any) -> int:
    """About how many bytes `value` would take, found without copying or drawing it."""
    kind = type(value).__name__
    if kind == "Figure":
        return int(value.bbox.width * value.bbox.height * 4)
    if kind in ("DataFrame", "Series"):
        return int(value.size) * 8
    return getattr(value, "nbytes", 0) or getattr(value, "width", 0) * getattr(value, "height", 0)
