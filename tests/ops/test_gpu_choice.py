"""Which back end runs, on pretended cards."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.ops import select
from mirada.ops.reference import ReferenceOps
from mirada.scheduler.caches.full import FullCache

triton = pytest.importorskip("triton")


@pytest.fixture
def machine(monkeypatch):
    """One with two cards and all that Triton needs, until a test takes something away."""
    state = SimpleNamespace(capability=(9, 0), current=0, missing={"flashinfer"})
    find_spec = importlib.util.find_spec

    def target():
        if "headers" in state.missing:
            raise RuntimeError("Python.h:\nNo such file")

    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: state.current,
        "set_device": lambda device: setattr(state, "current", device.index),
        "get_device_capability": lambda _: state.capability,
        "get_device_name": lambda _: "a card",
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name in state.missing else find_spec(name))
    monkeypatch.setattr(select.shutil, "which", lambda name: None if "compiler" in state.missing else name)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=target)))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("MIRADA_KERNELS", raising=False)
    return state


def chosen(**settings):
    return select.select_ops(Settings.from_keywords(settings))


@pytest.mark.parametrize("settings", [{}, {"attention_backend": "TRITON_ATTN", "moe_backend": "triton"}])
def test_a_gpu_gets_the_triton_kernels(machine, settings, caplog):
    ops = chosen(**settings)
    assert (ops.description, ops.device) == ("Triton kernels on a card, bfloat16", torch.device("cuda:0"))
    assert not caplog.messages


def test_the_named_card_is_current_for_loading_and_for_steps(machine):
    ops = chosen(device="cuda:1")
    assert machine.current == 1
    machine.current = 0
    ops.claim_thread()
    assert machine.current == 1


def test_the_reference_can_be_asked_for(machine, monkeypatch, caplog):
    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    assert chosen().description == "PyTorch reference operations on cuda, bfloat16"
    assert not caplog.messages


@pytest.mark.parametrize(
    ("lack", "cause"),
    [("card", "sm_75"), ("triton", "not installed"), ("compiler", "install gcc"), ("headers", "Python.h")],
)
def test_what_cannot_run_the_kernels_falls_back_and_says_why(machine, lack, cause, monkeypatch, caplog):
    machine.missing.add(lack)
    machine.capability = (7, 5) if lack == "card" else (8, 0)
    ops = chosen()
    assert isinstance(ops, ReferenceOps)
    assert (ops.device.type, ops.dtype) == ("cuda", torch.float16 if lack == "card" else torch.bfloat16)
    [line] = caplog.messages
    assert cause in line
    assert "\n" not in line
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    with pytest.raises(SettingError, match=cause):
        chosen()


def test_float32_turns_tf32_off(machine):
    torch.set_float32_matmul_precision("high")
    chosen(dtype="float32")
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(("name", "other"), [("attention_backend", "FLASH_ATTN"), ("moe_backend", "deep_gemm")])
def test_other_back_ends(machine, name, other, caplog):
    with pytest.raises(SettingError, match=f"{name}=FLASHINFER needs the flashinfer extra: pip install"):
        chosen(**{name: "FLASHINFER"})
    with pytest.raises(SettingError, match=f"{name} must be auto, triton or flashinfer"):
        chosen(**{name: 3})
    assert "Triton" in chosen(**{name: other}).description
    assert chosen(device="cpu", threads=1, **{name: "flashinfer"}).device.type == "cpu"
    assert [line.partition(" has no effect")[0] for line in caplog.messages] == [f"{name}={other}", name]


def test_an_fp8_cache_halves_the_bytes_and_needs_a_card_that_has_fp8(machine, monkeypatch, caplog):
    kind = FullCache(8, 128)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 9))
    assert [chosen(kv_cache_dtype=name).cache_bytes_per_token(kind) for name in ("auto", "fp8")] == [4096, 2048]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 6))
    with pytest.raises(SettingError, match="sm_89"):
        chosen(kv_cache_dtype="fp8")
    chosen(kv_cache_dtype="fp8", device="cpu", threads=1)
    assert caplog.messages == ["kv_cache_dtype has no effect on a CPU."]


def test_the_interpreter_refuses_what_it_gets_wrong(monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    with pytest.raises(SettingError, match="dtype must be float32 or float16"):
        chosen(device="cpu", dtype="bfloat16")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SettingError, match="TRITON_INTERPRET=1"):
        chosen(device="cpu")
