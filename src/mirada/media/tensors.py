"""Reads one dense tensor from the bytes of `torch.save` or `numpy.save`. Nothing in them is unpickled or run.

torch's format is read by hand, since planning must not import torch, and a stranger's pickle must not reach a loader.
"""

import io
import math
import pickletools
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.errors import RequestError
from mirada.media.fetch.sources import from_base64

Array = npt.NDArray[Any]

MAX_AXES = 8
MAX_PICKLE_BYTES = 4096  # A tensor's pickle takes about 200.

_STORAGES = {
    "torch DoubleStorage": "<f8",
    "torch FloatStorage": "<f4",
    "torch HalfStorage": "<f2",
    "torch BFloat16Storage": "<u2",
    "torch LongStorage": "<i8",
    "torch IntStorage": "<i4",
    "torch ShortStorage": "<i2",
    "torch CharStorage": "i1",
    "torch ByteStorage": "u1",
    "torch BoolStorage": "u1",
}
_LITERALS = ("GLOBAL", "BINUNICODE", "SHORT_BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1")
_TUPLES = ("EMPTY_TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
_MAX_NPY_HEADER_BYTES = 512
_NOT_PLAIN = "the file holds something other than one dense tensor of real numbers"


def from_torch(tensor: Any) -> Array:
    """Floats narrower than 32 bits are widened, since NumPy lacks some of them."""
    try:
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.itemsize < 4:
            tensor = tensor.float()
        array: Array = tensor.numpy()
    except (TypeError, RuntimeError):
        raise RequestError("the tensor must be dense, and hold its values") from None
    return array


def tensor_from_base64(text: str) -> Array:
    try:
        data = from_base64(text.encode())
    except ValueError:
        raise RequestError("the string is not base64") from None
    return read_tensor(data)


def read_tensor(data: bytes) -> Array:
    """The array may be a read-only view. bfloat16, which numpy lacks, becomes float32."""
    try:
        if data.startswith(b"\x93NUMPY"):
            return _read_npy(data)
        if data.startswith(b"PK\x03\x04"):
            return _read_archive(data)
    except (RequestError, MemoryError):
        raise
    except Exception:  # The libraries raise a dozen kinds on damaged input.
        raise RequestError("the tensor's file is damaged") from None
    raise RequestError("a tensor must be the output of numpy.save, or of torch.save in its default zip format")


def _read_npy(data: bytes) -> Array:
    """NumPy reads only the header. Its loader would allocate whatever shape that states."""
    file = io.BytesIO(data)
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, columns_first, dtype = read_header(file, max_header_size=_MAX_NPY_HEADER_BYTES)
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        raise RequestError(_NOT_PLAIN)
    stored = np.frombuffer(data, dtype, offset=file.tell())
    if math.prod(shape) != len(stored):
        raise RequestError(f"the tensor's shape does not match the {len(stored)} values that are stored")
    if columns_first:
        strides = [math.prod(shape[:axis]) for axis in range(len(shape))]
    else:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return _view(stored, 0, shape, strides)


def _read_archive(data: bytes) -> Array:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise RequestError("the tensor's file is compressed, which torch.save never does")
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        if "byteorder" in names and archive.read(names["byteorder"]) != b"little":
            raise RequestError("the tensor was saved on a big-endian machine; use numpy.save there")
        tree = _outline(archive.read(names["data.pkl"]))
        match tree:
            case ["torch._utils _rebuild_parameter", (inner, _, _)]:
                tree = inner
        match tree:
            case [
                "torch._utils _rebuild_tensor_v2",
                (("storage", str(kind), str(key), _, int(count)), offset, tuple(shape), tuple(strides), _, _),
            ] if kind in _STORAGES:
                stored = np.frombuffer(archive.read(names[f"data/{key}"]), _STORAGES[kind])
            case _:
                raise RequestError(_NOT_PLAIN)
    if count != len(stored):
        raise RequestError(f"the tensor's size does not match the {len(stored)} values that are stored")
    values = _view(stored, offset, shape, strides)
    if kind == "torch BFloat16Storage":
        return np.asarray(values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(bool) if kind == "torch BoolStorage" else values


def _outline(pickled: bytes) -> Any:
    """What a pickle would do, as inert data: a global is its name, and a call is [name, arguments]."""
    if len(pickled) > MAX_PICKLE_BYTES:
        raise RequestError(_NOT_PLAIN)
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "MARK":
                marks.append(len(stack))
            case name if name == "TUPLE" or name in _TUPLES:
                first = marks.pop() if name == "TUPLE" else len(stack) - _TUPLES.index(name)
                stack[first:] = [tuple(stack[first:])]
            case "STACK_GLOBAL":
                stack[-2:] = [" ".join(stack[-2:])[:100]]
            case "REDUCE":
                stack[-2:] = [stack[-2:]]
            case "BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET":
                stack.append(memo[argument])
            case "PROTO" | "FRAME" | "BINPERSID" | "STOP":
                pass
            case _:
                raise RequestError(_NOT_PLAIN)
    return stack[0] if len(stack) == 1 else None


def _view(stored: Array, offset: Any, shape: Sequence[Any], strides: Sequence[Any]) -> Array:
    """`stored` is [values]. `offset` and `strides` count values, and are checked to stay within those."""
    are_counts = all(type(number) is int and number >= 0 for number in (offset, *shape, *strides))
    if not are_counts or len(shape) != len(strides) or len(shape) > MAX_AXES:
        raise RequestError(f"the tensor must have a valid shape and strides, on at most {MAX_AXES} axes")
    if 0 in shape:
        raise RequestError("the tensor is empty")
    steps = [stride if side > 1 else 0 for side, stride in zip(shape, strides, strict=True)]
    last = offset + sum((side - 1) * step for side, step in zip(shape, steps, strict=True))
    if last >= len(stored) or math.prod(shape) > len(stored):
        raise RequestError(f"the tensor needs more than the {len(stored)} values stored; save it as contiguous()")
    size = stored.itemsize
    return np.ndarray(shape, stored.dtype, stored, offset * size, [step * size for step in steps])
