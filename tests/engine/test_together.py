"""Features together: a drawn combination gives the plain result at its precision, or is refused at start with a reason.

Plain is each request alone, whole, uncached, undrafted and op by op, on one thread. A failure prints its combination.
"""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.core.errors import SettingError
from mirada.core.media import Size
from mirada.media.dummy import dummy_image, dummy_sound, dummy_video
from mirada.ops.cpu import instruction_sets
from mirada.ops.interface import Ops
from mirada.scheduler.caches.full import FullCache
from mirada.scheduler.caches.recurrent import RecurrentCache
from tests import tiny
from tests.engine.test_same_result import PLAIN, numbers_of
from tests.engine.test_speculation import counted, guess_from
from tests.support.dividing import EXPERTS, OVERLAP
from tests.support.driving import metric
from tests.tiny import eagle
from tests.tiny.families import qwen3_5

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="equal bits need the native kernels")

FAMILIES = list(tiny.RECIPES)
QUICK = range(len(FAMILIES))
MANY = range(len(FAMILIES), 12 * len(FAMILIES))
DIVIDED = range(1000, 1000 + 4 * len(FAMILIES))
TAKE_NO_DRAFT_HEAD = {"whisper", "gemma3n", "gemma3n_text", "gemma4", "gemma4_text"}
TWO_LAYERS = {"qwen3_5_text", "qwen3_5_moe_text"}
MIXTURES = {"qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_omni", "glm4v_moe", "ernie"}
MIXTURES |= {"gemma4_moe", "gemma4_moe_text"}
SHARE_CACHES = {"gemma3n", "gemma3n_text", "gemma4", "gemma4_text"}
AWQ = {name: {} for name in ("llama", "qwen2", "qwen2_vl", "qwen2_5_vl")} | {"qwen3_moe": {"moe_intermediate_size": 32}}
"""Those whose tiny matrices are whole groups."""
PRECISIONS = [{}, {"dtype": "float32"}, {"dtype": "float16"}, {"quantization": "int8"}, {"quantization": "int4"}]
LAYOUTS = [(2, 1, 1), (1, 2, 1), (1, 1, 2)] * 3 + [(2, 2, 1), (2, 1, 2), (1, 2, 2), (1, 3, 1), (3, 1, 1)]
SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["abab", "cd"]}}, "required": ["a"]}
SAMPLING = [
    {"temperature": 0},
    {"top_k": 20, "min_p": 0.01},
    {"top_p": 0.9, "temperature": 0.7, "n": 2},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
    {"allowed_token_ids": [64, 65, 66], "bad_words": ["ab", "ccc"], "logit_bias": {64: 2.0}},
    {"allowed_token_ids": [64, 65, 66], "stop": ["cab"], "min_tokens": 5},
]
SHAPES = [None] * 3 + [{"regex": "(ab|ac){9}"}, {"json": SCHEMA}, {"choice": ["yes yes yes", "no no no"]}]
OPENING = "A beginning that fills more than one block. "
MEDIA = {
    "image": [dummy_image(Size(84, 56)), dummy_image(Size(40, 70), 1)],
    "video": [dummy_video(Size(64, 48), 4, 2.0)],
    "audio": [(dummy_sound(seconds, 16_000), 16_000) for seconds in (1, 1.7)],
}


@dataclass
class Combination:
    family: str
    stored: dict
    """Options of `tiny.build`."""
    kernels: str
    arithmetic: dict
    """The settings that may change the result, so the plain engine has them too."""
    settings: dict
    drafter: str | None
    cramped: bool
    on_disk: bool
    ahead: bool
    """Whether the loop runs a step ahead, as on a GPU."""

    @property
    def sizes(self):
        return [self.settings.get(name, 1) for name in SIZES]

    @property
    def splits_sums(self):
        return self.sizes[0] > 1 or self.spreads_experts

    @property
    def spreads_experts(self):
        return "enable_expert_parallel" in self.settings and self.sizes[0] * self.sizes[2] > 1

    @property
    def refusal(self):
        """As the docs have it. Nothing else may be refused, and these may not run."""
        shards, stages, _ = self.sizes
        rules = [
            ("enable_dbo" in self.settings and not self.spreads_experts, "enable_dbo needs enable_expert_parallel"),
            (self.family in SHARE_CACHES and stages > 2, "layers that share a KV cache on different stages"),
            (self.family in TWO_LAYERS and stages > 2, "is more than the layers"),
            (shards == 3, "does not divide the . attention heads"),
            (self.spreads_experts and self.family not in MIXTURES, "is for a mixture of experts"),
            (self.spreads_experts and shards * self.sizes[2] == 4, "experts do not divide among 4 devices"),
            (self.kernels == "reference" and "quantization" in self.arithmetic, "needs the native CPU kernels"),
            (self.family in TAKE_NO_DRAFT_HEAD and self.drafter == "eagle3", "cannot take an EAGLE3 head"),
        ]
        return "|".join(reason for holds, reason in rules if holds)


def draw_combination(seed):
    rng, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    recipe, divided = tiny.RECIPES[family], seed in DIVIDED
    stored = [{}, {}, {"fp8": (16, 32)}, rng.choice([{}, *recipe.variants.values()])]
    stored += [recipe.variants["window"]] if "window" in recipe.variants else []
    stored += [AWQ[family] | {"awq_group": 32}] if family in AWQ else []
    kernels = rng.choice([instruction_sets()[0]] * 6 + ["generic", "reference"])
    arithmetic = dict(
        rng.choice([one for one in PRECISIONS if kernels != "reference" or "float16" not in one.values()])
    )
    if "video" in recipe.modalities and family.startswith("qwen") and rng.random() < 0.25:
        arithmetic["video_pruning_rate"] = 0.5
    settings = {
        "max_num_batched_tokens": rng.choice([None, 17, 24, 64] if divided else [None, 3, 7, 16, 17, 64]),
        "block_size": rng.choice([16, 16, 32, 48]),
        "max_num_seqs": rng.choice([None, None, 2, 3]),
        "enable_prefix_caching": rng.random() < 0.7,
        "mm_processor_cache_gb": rng.choice([4, 4, 0]),
        "enforce_eager": rng.random() < 0.25,
        "threads": 1 if divided else rng.choice([1, 1, 1, 2]),
    }
    if divided:
        settings |= dict(zip(SIZES, rng.choice(LAYOUTS), strict=True))
        if rng.random() < (0.8 if family in MIXTURES else 0.05):
            settings |= EXPERTS | rng.choice([{}, OVERLAP])
    drafter = rng.choice([None, "ngram", "eagle3"])
    flags = (rng.random() < share for share in (0.6, 0.3, 0.3))
    stored = rng.choice(stored)
    if family in qwen3_5.RECIPES and rng.random() < 0.4:
        drafter = "mtp"
        stored = stored | qwen3_5.PUBLISHED  # Only that layout has the head.
    return Combination(family, stored, kernels, arithmetic, settings, drafter, *flags)


def draw_requests(family, rng):
    """They share beginnings and media, and each modality occurs."""
    modalities, prompts, params = tiny.RECIPES[family].modalities, [], []
    for number in range(5):
        kinds = [*modalities[number : number + 1], *rng.sample(modalities, rng.randint(0, len(modalities) // 2))]
        text = rng.choice(["Hi", "ab ab ab ab", "What is this? What is this?"])
        if family == "whisper":
            prompts.append({"prompt": text, "multi_modal_data": {"audio": rng.choice(MEDIA["audio"])}})
        else:
            parts = [{"type": kind, kind: rng.choice(MEDIA[kind])} for kind in kinds]
            opening = {"type": "text", "text": OPENING * rng.randint(0, 1)}
            prompts.append([{"role": "user", "content": [opening, *parts, {"type": "text", "text": text}]}])
        shape, scored = rng.choice(SHAPES), rng.choice([None, None, 1])
        common = {"seed": number, "max_tokens": rng.choice([1, 20, 40, 60]), "logprobs": 3, "ignore_eos": not shape}
        sampling = rng.choice(SAMPLING[: 4 if common["max_tokens"] == 1 else None])
        params.append(SamplingParams(**common, **sampling, structured_outputs=shape, prompt_logprobs=scored))
    return prompts, params


def ask(llm, prompts, params, **options):
    return (llm.generate if isinstance(prompts[0], dict) else llm.chat)(prompts, params, **options)


def plain_answers(folder, arithmetic, prompts, params):
    """Those, and the bytes that a token takes in each layer's cache."""
    with LLM(folder, device="cpu", **PLAIN | arithmetic) as llm:
        runner = llm.engine.loop.runner
        outputs = [ask(llm, [prompt], [own])[0] for prompt, own in zip(prompts, params, strict=True)]
        return outputs, runner.ops, runner._decoder.cache_kinds


def tight_cache(drawn, expected, ops, kinds):
    """Bytes for the longest answer and a block, so that the others are pre-empted."""
    shards, stages, _ = drawn.sizes
    size = drawn.settings["block_size"]
    state = sum(ops.cache_bytes_per_token(kind) for kind in kinds if isinstance(kind, RecurrentCache))
    kinds = [kind for kind in kinds if not isinstance(kind, RecurrentCache)]
    widest = max(kinds, key=ops.cache_bytes_per_token)
    layer = ops.cache_bytes_per_token(widest)
    longest = max(len(output.prompt_token_ids) + len(one.token_ids) for output in expected for one in output.outputs)
    context = max(kind.encoder_rows for kind in kinds)
    blocks = math.ceil(longest / size) + math.ceil(context / size) + 1
    heads = {"eagle3": ops.cache_bytes_per_token(FullCache(eagle.KV_HEADS, eagle.DIM)), "mtp": layer}
    token = math.ceil(len(kinds) / stages) * layer // min(shards, widest.heads) + heads.get(drawn.drafter, 0)
    tokens = blocks * size * token
    # Recurrent states take a quarter of the whole, and at least one is needed.
    return tokens + max(state, tokens // 3) if state else tokens


def distance(outputs, expected):
    """The usual gap between logprobs, up to where two answers part. A few are far larger, where a router tips."""
    gaps = []
    for output, wanted in zip(outputs, expected, strict=True):
        rows = list(zip((output.prompt_logprobs or [])[1:], (wanted.prompt_logprobs or [])[1:], strict=True))
        for one, other in zip(output.outputs, wanted.outputs, strict=True):
            parted = np.cumsum([0, *(a != b for a, b in zip(one.token_ids, other.token_ids, strict=False))])
            rows += [row for *row, gone in zip(one.logprobs, other.logprobs, parted, strict=False) if not gone]
        gaps += [abs(a[token].logprob - b[token].logprob) for a, b in rows for token in a.keys() & b.keys()]
    return np.quantile(gaps, 0.7)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folders, threads = {}, torch.get_num_threads()

    def build(family, stored):
        if (key := (family, repr(stored))) not in folders:
            folders[key] = tiny.build(family, tmp_path_factory.mktemp(family), **stored)
        return folders[key]

    yield build
    torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.long) for seed in (*MANY, *DIVIDED))])
def test_a_combination_gives_the_plain_result(seed, built, tmp_path, monkeypatch, record_property):
    print(drawn := draw_combination(seed))
    monkeypatch.setenv("MIRADA_KERNELS", drawn.kernels)
    folder, settings = built(drawn.family, drawn.stored), {"device": "cpu"} | drawn.arithmetic | drawn.settings
    if drawn.on_disk:
        settings["cache_dir"] = tmp_path / "cache"
    if drawn.drafter == "ngram":
        settings["speculative_config"] = {"method": "ngram", "prompt_lookup_min": 1}
    elif drawn.drafter == "mtp":
        settings["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 3}
    elif drawn.drafter:
        settings["speculative_config"] = {"model": eagle.build(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])}
    if drawn.refusal:
        record_property("refused", drawn.refusal)
        with pytest.raises(SettingError, match=drawn.refusal):
            LLM(folder, **settings)
        return

    rng = random.Random(seed)
    requests = draw_requests(drawn.family, rng)
    plainly = functools.partial(plain_answers, folder, prompts=requests[0], params=requests[1])
    expected, ops, kinds = plainly(drawn.arithmetic)
    if drawn.cramped:
        settings["kv_cache_memory_bytes"] = tight_cache(drawn, expected, ops, kinds)
    if drawn.drafter:
        guess_from([one.token_ids for output in expected for one in output.outputs], monkeypatch)
    monkeypatch.setattr(Ops, "steps_ahead", int(drawn.ahead))
    with LLM(folder, **settings) as llm:
        rounds = [ask(llm, *requests), ask(llm, *requests)]  # the second meets the caches
        if drawn.on_disk:
            llm.reset_prefix_cache()
            llm.reset_mm_cache()
            rounds.append(ask(llm, *requests))
        assert metric(llm, "kv_cache_usage_perc") == 0
        record_property("pre-emptions", metric(llm, "num_preemptions"))
        record_property("accepted drafts", sum(counted(llm, "accepted_tokens")))
        record_property("cached tokens", sum(output.num_cached_tokens for output in rounds[1]))

    if drawn.splits_sums and drawn.kernels != "reference" and drawn.arithmetic.get("dtype") != "float32":
        # Each device rounds its own share, so the result is another rounding of the float32 one, and no worse.
        exact = plainly(drawn.arithmetic | {"dtype": "float32", "quantization": None})[0]
        assert max(distance(outputs, exact) for outputs in rounds) <= 2 * distance(expected, exact)
        return
    tolerance = 1e-4 if drawn.splits_sums or drawn.kernels == "reference" else 0
    for outputs in rounds:
        (tokens, logprobs), (wanted_tokens, wanted_logprobs) = numbers_of(outputs), numbers_of(expected)
        assert tokens == wanted_tokens
        np.testing.assert_allclose(logprobs, wanted_logprobs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("seeds", [MANY, DIVIDED])
def test_most_draws_run_and_leave_no_family_out(seeds):
    running = [drawn for drawn in map(draw_combination, seeds) if not drawn.refusal]
    assert len(running) >= 0.6 * len(seeds)
    assert {drawn.family for drawn in running} >= set(FAMILIES) - (TAKE_NO_DRAFT_HEAD if seeds is DIVIDED else set())
