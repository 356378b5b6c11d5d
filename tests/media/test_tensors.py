"""Tensors from the bytes that torch and numpy write, and from bytes that they would never write."""

import base64
import io
import os
import random
import zipfile

import numpy as np
import pytest
import torch

from mirada.core.errors import RequestError
from mirada.media.tensors import read_tensor, tensor_from_base64

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def repacked(data, entry="", change=bytes, compression=zipfile.ZIP_STORED):
    """With correct checksums, so that the change reaches the reader."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(entry) else old.read(name))
    return file.getvalue()


def draw_tensor(draw):
    shape = [draw.randint(1, 7) for _ in range(draw.randint(0, 4))]
    values = torch.rand(shape, generator=torch.Generator().manual_seed(draw.getrandbits(32)))
    tensor = (values * 100 - 20).to(draw.choice(DTYPES))
    tensor = tensor[tuple(slice(draw.randrange(side), None, draw.randint(1, 2)) for side in shape)]
    return tensor.permute(draw.sample(range(len(shape)), len(shape)))


def as_numpy(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def test_what_torch_and_numpy_save_is_read_exactly():
    draw = random.Random(0)
    for _ in range(300):
        tensor = draw_tensor(draw)
        expected = as_numpy(tensor)
        if tensor.is_floating_point() and draw.random() < 0.3:
            tensor = torch.nn.Parameter(tensor)
        for data in (saved(tensor, pickle_protocol=draw.randint(2, 5)), npy(expected), npy(expected.copy("F"))):
            np.testing.assert_array_equal(read_tensor(data), expected, strict=True)


def test_base64_may_have_line_breaks_and_lack_padding():
    text = base64.encodebytes(npy(np.arange(3, dtype=">f4"))).decode()
    assert "=" in text
    assert tensor_from_base64(text.replace("=", "")).tolist() == [0, 1, 2]
    for bad in ("é", "A", "no!"):
        with pytest.raises(RequestError, match="base64"):
            tensor_from_base64(bad)


@pytest.mark.filterwarnings("ignore:invalid .*escape")  # from pickletools, on a damaged name
def test_mutated_bytes_are_refused_or_stay_within_the_payload():
    draw, outcomes = random.Random(1), set()

    def mutate(data):
        data = bytearray(data)
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(data))
            data[start : start + draw.choice([0, 1, 1, 1, 4])] = draw.randbytes(draw.choice([0, 1, 1, 1, 4]))
        return bytes(data)

    for _ in range(500):
        data = saved(tensor := draw_tensor(draw))
        cut = data[: draw.randrange(len(data))]
        for changed in (mutate(data), cut, repacked(data, "data.pkl", mutate), mutate(npy(as_numpy(tensor)))):
            try:
                assert read_tensor(changed).copy().size <= len(changed)
                outcomes.add("read")
            except RequestError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for data in (saved(Trap()), npy(np.array([Trap()]))):
        with pytest.raises(RequestError, match="dense tensor"):
            read_tensor(data)
    assert not list(tmp_path.iterdir())


def respelled(old, new):
    """Of a [2, 3] tensor, whose pickle has the offset 0, then the shape, then the strides."""
    data = saved(torch.ones(2, 3))
    assert data.count(old) == 1
    return repacked(data, "data.pkl", lambda pickled: pickled.replace(old, new))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: saved(torch.eye(3).to_sparse()), "dense tensor"),
        (lambda: saved({"a": torch.ones(2)}), "dense tensor"),
        (lambda: saved((torch.ones(2), torch.ones(2))), "dense tensor"),
        (lambda: saved(torch.ones(2, dtype=torch.complex64)), "dense tensor"),
        (lambda: saved(torch.ones(2, device="meta")), "dense tensor"),
        (lambda: saved(torch.ones(2)._neg_view()), "dense tensor"),
        (lambda: saved(torch.ones(2), _use_new_zipfile_serialization=False), "zip format"),
        (lambda: saved(torch.ones(1).expand(10**6, 10**6)), "more than the 1 values"),
        (lambda: saved(torch.ones(10**9, 0)), "empty"),
        (lambda: repacked(saved(torch.zeros(10**5)), compression=zipfile.ZIP_DEFLATED), "compressed"),
        (lambda: repacked(saved(torch.ones(4)), "data/0", lambda data: data[:8]), "does not match"),
        (lambda: repacked(saved(torch.ones(4)), "byteorder", lambda _: b"big"), "big-endian"),
        (lambda: respelled(b"QK\x00", b"QK\x01"), "more than the 6 values"),
        (lambda: respelled(b"K\x03K\x01\x86", b"K\x04K\x01\x86"), "more than the 6 values"),
        (lambda: respelled(b"K\x03K\x01\x86", b"K\x03J\xff\xff\xff\xff\x86"), "strides"),
        (lambda: npy(np.ones(3)).replace(b"(3,), }      ", b"(3000000,), }"), "does not match"),
    ],
)
def test_anything_but_a_plain_tensor_is_refused(make, words):
    with pytest.raises(RequestError, match=words):
        read_tensor(make())
