"""Sizing the KV cache on a card, and running out of its memory, with made-up readings."""

import weakref

import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.core.errors import RequestError, SettingError
from mirada.core.media import Size
from mirada.families.qwen3_vl.model import Qwen3Vl
from mirada.media.dummy import dummy_image
from mirada.ops.interface import Ops
from mirada.ops.memory import Reading
from mirada.ops.reference import ReferenceOps
from mirada.scheduler.caches.blocks import BlockPool
from tests import tiny

GIB = 1 << 30
SETTINGS = {"device": "cpu", "threads": 1, "max_model_len": 128, "max_num_batched_tokens": 160}


class Card:
    def __init__(self):
        self.reading, self.peaks, self.releases, self.encoded, self.most_tokens = None, 0, 0, [], 10**9

    def read(self):
        return self.reading

    def peak(self, work):
        work()
        self.peaks += 1
        return GIB

    def release(self):
        self.releases += 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("qwen3_vl", tmp_path_factory.mktemp("qwen3_vl"))


@pytest.fixture
def card(monkeypatch):
    card, encode, new_cache, new_pool = Card(), Qwen3Vl.encode, ReferenceOps.new_cache, BlockPool.__init__
    card.reading = Reading(total=80 * GIB, free=70 * GIB, held=10 * GIB)

    def limited(model, units):
        card.encoded.append([unit.tokens for unit in units])
        if sum(card.encoded[-1]) > card.most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return encode(model, units)

    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    monkeypatch.setattr(Ops, "memory", card)
    monkeypatch.setattr(Qwen3Vl, "encode", limited)
    monkeypatch.setattr(ReferenceOps, "new_cache", lambda ops, kind, slots: new_cache(ops, kind, min(slots, 4096)))
    monkeypatch.setattr(BlockPool, "__init__", lambda pool, blocks: new_pool(pool, min(blocks, 256)))
    return card


def kv_bytes(folder, **settings):
    """To within a block."""
    with LLM(folder, **SETTINGS | settings) as llm:
        decoder = llm.engine.loop.runner._decoder.config
        token = len(decoder.layers) * 2 * decoder.attention.kv_heads * decoder.attention.head_dim * 4
        return pytest.approx(llm.engine.budgets.kv_cache_tokens * token, abs=16 * token)


@pytest.mark.parametrize(("free", "share", "room"), [(70, 0.9, 72 - 10), (70, 0.5, 40 - 10), (20, 0.9, 20)])
def test_the_kv_cache_gets_what_is_left(free, share, room, folder, card):
    card.reading = card.reading._replace(free=free * GIB)
    working, spare, encoder_cache = 2, 2, 1.25
    assert kv_bytes(folder, gpu_memory_utilization=share) == (room - working - spare - encoder_cache) * GIB


def test_the_profile_fills_a_step_with_the_largest_media_that_fit_the_context(folder, card):
    kv_bytes(folder, mm_processor_kwargs={"max_pixels": 2**24})
    image, video = card.encoded
    assert 100 <= image[0] <= 128 and 100 <= video[0] <= 128
    assert sum(image) >= 160 and sum(video) >= 160


def test_a_first_run_is_not_measured(folder, card, monkeypatch):
    """It may check the kernels, so the first start on a card would get a smaller KV cache than later ones."""
    measured = []

    def peak(work):
        earlier = list(card.encoded)
        work()
        measured.extend(batch in earlier for batch in card.encoded[len(earlier) :])
        return GIB

    monkeypatch.setattr(Ops, "warms_up", True)
    monkeypatch.setattr(card, "peak", peak)
    kv_bytes(folder)
    assert measured == [True, True]


def test_what_is_not_needed_is_not_profiled(folder, card):
    assert kv_bytes(folder, kv_cache_memory_bytes=GIB) == GIB
    assert card.peaks == 0
    assert kv_bytes(folder, limit_mm_per_prompt={"image": 0, "video": 0}) == (72 - 10 - 2 - 2) * GIB
    assert not card.encoded
    kv_bytes(folder, limit_mm_per_prompt={"video": 0})
    assert len(card.encoded) == 1


def test_what_does_not_fit_is_refused_with_its_sizes(folder, card, monkeypatch):
    def refused(pattern, **settings):
        with pytest.raises(SettingError, match=pattern):
            LLM(folder, **SETTINGS | settings)

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    sizes = "weights take 10.00 GiB and leave 70.00 GiB of 80.00 GiB free"
    refused(f"{sizes}, working memory takes 4.00 GiB.*12.00 GiB.*raise gpu_memory_util", gpu_memory_utilization=0.15)
    refused(f"has {70 * GIB} bytes free.*lower it", kv_cache_memory_bytes=71 * GIB)
    card.reading = card.reading._replace(free=5 * GIB)
    refused("leave 5.00 GiB.*other processes")
    card.most_tokens = 10
    refused("does not fit.*10.00 GiB.*more working memory; lower")
    monkeypatch.setattr(ReferenceOps, "new_cache", out_of_memory)
    refused(r"KV cache of \d+ tokens does not fit.*lower kv_cache_memory_bytes", kv_cache_memory_bytes=GIB)
    monkeypatch.setattr(ReferenceOps, "pack", out_of_memory)
    refused("weights.*do not fit.*files hold 0.00 GiB, and 5.00 GiB of 80.00 GiB was free.*smaller")


def test_an_image_that_runs_out_of_memory_fails_alone(folder, card):
    def ask(side):
        return {"prompt": "<|image_pad|>?", "multi_modal_data": {"image": dummy_image(Size(side, side))}}

    greedy = SamplingParams(max_tokens=2, temperature=0)
    with LLM(folder, **SETTINGS, mm_processor_kwargs={"min_pixels": 1, "max_pixels": 2**24}) as llm:
        [expected] = llm.generate(ask(64), greedy)
        card.most_tokens = card.encoded[-1][0]
        with pytest.raises(RequestError, match="tokens at once do not fit the free memory of the GPU"):
            llm.generate(ask(128), greedy)
        assert card.releases == 1
        llm.reset_mm_cache(), llm.reset_prefix_cache()
        assert llm.generate(ask(64), greedy)[0].outputs == expected.outputs


def test_another_model_in_the_process_is_not_counted_as_weights(monkeypatch):
    held = [30 * GIB]
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: sum(held))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 * GIB - sum(held), 80 * GIB))
    ops = ReferenceOps(torch.device("cuda"), torch.bfloat16)
    ops.memory.read()
    held.append(4 * GIB)
    assert ops.memory.read() == Reading(total=80 * GIB, free=46 * GIB, held=4 * GIB)


def test_closing_hands_the_kv_cache_back(folder, card, monkeypatch):
    with LLM(folder, **SETTINGS, kv_cache_memory_bytes=GIB) as llm:
        llm.generate("Hello", SamplingParams(max_tokens=2))
        cache, at_release = weakref.ref(llm.engine.loop.runner._caches[0]), []
        monkeypatch.setattr(card, "release", lambda: at_release.append(cache()))
    assert at_release == [None]
