"""Drafts change the number of steps and nothing else."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.media import Size
from mirada.core.prompt import Positions, Prompt
from mirada.core.step import ChunkResult
from mirada.media.dummy import dummy_image, dummy_sound, dummy_video
from mirada.ops.cpu import instruction_sets
from mirada.ops.memory import Reading
from mirada.runner import runner, sizing
from mirada.runner.drafter import Drafter
from mirada.scheduler.caches.full import FullCache
from mirada.scheduler.drafting import HeadSlots
from mirada.scheduler.lookup import PromptLookup
from mirada.scheduler.scheduler import Scheduler
from mirada.scheduler.sequence import Sequence
from tests import tiny
from tests.tiny import eagle

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="equal bits need the native kernels")

SMALL = {"threads": 1, "device": "cpu"}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
LONG = {"max_tokens": 50, "ignore_eos": True, "logprobs": 2}
SCHEMA = {"type": "object", "properties": {"name": {"enum": ["abcabcabc"]}, "n": {"type": "boolean"}}}
PARAMS = [
    SamplingParams(temperature=0, **LONG),
    SamplingParams(seed=1, top_k=20, n=2, prompt_logprobs=1, **LONG),
    SamplingParams(temperature=0, repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.2, **LONG),
    SamplingParams(seed=2, allowed_token_ids=[64, 65, 66], bad_words=["ab", "ccc", "bab"], **LONG),
    SamplingParams(seed=3, allowed_token_ids=[64, 65, 66], stop=["cab"], min_tokens=9, max_tokens=60),
    SamplingParams(seed=4, allowed_token_ids=[64, 65], stop_token_ids=[65], min_tokens=7, max_tokens=60),
    SamplingParams(seed=5, structured_outputs={"json": SCHEMA | {"required": ["name", "n"]}}, max_tokens=90),
    SamplingParams(seed=6, structured_outputs={"regex": "(ab|ac){9}"}, max_tokens=60),
]
MEDIA = {"image": dummy_image(Size(84, 56)), "video": dummy_video(Size(64, 64), 4, 2.0)}
SEEING = {"prompt": "<|image_pad|> and <|video_pad|> abab", "multi_modal_data": MEDIA}
HEARING = {"prompt": "abab", "multi_modal_data": {"audio": (dummy_sound(1, 16_000), 16_000)}}


def results(outputs):
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


def counted(llm, name):
    metrics = [metric for metric in llm.get_metrics() if metric.name == f"mirada:spec_decode_num_{name}"]
    return [metric.value for metric in metrics]


def guess_from(known, monkeypatch):
    """Makes either drafter right about four times in five, as no random model's would be. The head still runs."""
    rng, by_sequence, draft = random.Random(0), {}, Drafter.draft

    def propose(self, sequence, least_chance):
        done = len(sequence.tokens) - len(sequence.prompt.token_ids)
        answers = (a for a in known if a[:done] == sequence.tokens[-done:])
        guesses = (next(answers, [])[done:] + [64] * self.most)[: rng.randint(2, self.most)]
        by_sequence[sequence.id] = [token if rng.random() < 0.8 else rng.randrange(300) for token in guesses]
        return list(by_sequence[sequence.id])

    def draft_then_guess(self, step):
        kept, step.least_chance = step.least_chance, 0
        draft(self, step)
        step.least_chance = kept
        for chunk in step.chunks:
            chunk.keep_drafts(by_sequence.get(chunk.sequence, [])[: chunk.num_drafts])

    monkeypatch.setattr(PromptLookup, "propose", propose)
    monkeypatch.setattr(HeadSlots, "propose", propose)
    monkeypatch.setattr(Drafter, "draft", draft_then_guess)


@pytest.mark.parametrize(
    ("name", "options", "prompt", "methods"),
    [
        ("qwen3_vl_moe", {}, SEEING, ["ngram", "eagle3"]),
        ("qwen3_moe", tiny.RECIPES["qwen3_moe"].variants["window"], "abab " * 8, ["ngram", "eagle3"]),
        ("whisper", {}, HEARING, ["ngram"]),
    ],
    ids=["image and video", "sliding", "cross-attention"],
)
def test_answers_equal_plain_ones_to_the_bit(name, options, prompt, methods, tmp_path, monkeypatch):
    folder, prompts = tiny.build(name, tmp_path / "model", **options), [prompt] * len(PARAMS)
    with LLM(folder, **SMALL) as plain:
        expected = plain.generate(prompts, PARAMS)
        own = plain.engine.loop.runner
        blocks = 2 * (len(expected[0].prompt_token_ids) // 16) + 9
        kinds = own._decoder.cache_kinds
        slots = {kind: 2 * kind.encoder_rows + 32 if kind.encoder_rows else 16 * blocks for kind in kinds}
        kv_bytes = sum(slots[kind] * own.ops.cache_bytes_per_token(kind) for kind in kinds)
    guess_from([answer.token_ids for output in expected for answer in output.outputs], monkeypatch)
    tight = {"max_num_batched_tokens": 11, "kv_cache_memory_bytes": kv_bytes}
    for method in methods:
        config = NGRAM if method == "ngram" else {"model": eagle.build(tmp_path / "head"), "num_speculative_tokens": 4}
        with LLM(folder, speculative_config=config, **SMALL) as roomy:
            assert results(roomy.generate(prompts, PARAMS)) == results(expected)
            assert 100 < sum(counted(roomy, "accepted_tokens")) < sum(counted(roomy, "draft_tokens"))
        with LLM(folder, speculative_config=config, **SMALL, **tight) as cramped:
            assert results(cramped.generate(prompts, PARAMS)) == results(expected)
            assert cramped.engine.loop.scheduler.preemptions or prompt is not SEEING
            assert sum(counted(cramped, "accepted_tokens")) > 50
            assert cramped.engine.loop.scheduler.caches.usage == 0


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", ["ngram", "eagle3"])
def test_padded_graphs_and_running_ahead(method, tmp_path, monkeypatch):
    """With the GPU's kernels, whose graphs are imitated where there is no GPU."""
    folder, small = (
        tiny.build("llama", tmp_path / "model", num_hidden_layers=1),
        {"max_model_len": 64, "dtype": "float32"},
    )
    params = SamplingParams(seed=0, max_tokens=5, ignore_eos=True)
    with LLM(folder, **SMALL, **small) as plain:
        expected = plain.generate("abc", params)[0].outputs[0].token_ids
    guess_from([expected], monkeypatch)
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    head = {"model": eagle.build(tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 1, 1])}
    config = (NGRAM if method == "ngram" else head) | {"num_speculative_tokens": 2}
    with LLM(folder, speculative_config=config, kv_cache_memory_bytes=1 << 20, max_num_seqs=2, **small) as llm:
        assert llm.generate("abc", params)[0].outputs[0].token_ids == expected
        assert sum(counted(llm, "accepted_tokens"))
        assert ("logits", 4) in llm.engine.loop.runner._forward.replays.recorded  # three rows, padded


def test_blocks_that_drafts_filled_serve_the_next_turn(tiny_llama):
    params = SamplingParams(temperature=0, allowed_token_ids=[64], **LONG)
    with LLM(tiny_llama, speculative_config=NGRAM, **SMALL) as llm, LLM(tiny_llama, **SMALL) as plain:
        [first] = llm.generate("aaaa", params)
        longer = {"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids}
        assert (again := llm.generate(longer, PARAMS[0]))[0].num_cached_tokens == 48
        assert results(again) == results(plain.generate(longer, PARAMS[0]))
        accepted, drafted = counted(llm, "accepted_tokens_per_pos"), counted(llm, "draft_tokens_per_pos")
        assert len(accepted) == 8
        assert accepted == sorted(accepted, reverse=True)
        assert [sum(accepted), drafted[0]] == counted(llm, "accepted_tokens") + counted(llm, "drafts")
        assert sum(accepted) > 35


@pytest.mark.parametrize("honest", [True, False])
def test_samples_follow_the_models_distribution(tiny_llama, honest, monkeypatch):
    """Three tokens out of three, against transformers. The other verifier accepts every draft."""
    allowed, count, prompt = [64, 65, 66], 1200, [64, 65, 66, 64, 66, 65, 65, 64, 64, 66, 66]
    if not honest:
        wait = runner.Runner.wait

        def credulous(self, launch):
            result = wait(self, launch)
            for chunk, outcome in zip(launch.step.chunks, result.chunks, strict=True):
                outcome.token_ids[: chunk.num_drafts] = chunk.drafts
            return result

        monkeypatch.setattr(runner, "accepted", lambda chunk, drawn: len(drawn))
        monkeypatch.setattr(runner.Runner, "wait", credulous)
    monkeypatch.setattr(PromptLookup, "least_chance", lambda *_: 1e-9)
    with LLM(tiny_llama, speculative_config=NGRAM, dtype="float32", **SMALL) as llm:
        params = [
            SamplingParams(seed=n, n=12, max_tokens=3, temperature=2, allowed_token_ids=allowed) for n in range(100)
        ]
        outputs = [llm.generate({"prompt_token_ids": prompt}, each)[0] for each in params]
        assert counted(llm, "draft_tokens")[0] > count / 2
    seen = Counter(tuple(answer.token_ids) for output in outputs for answer in output.outputs)
    answers = torch.cartesian_prod(*[torch.arange(3)] * 3)
    ids = torch.cat([torch.tensor(prompt).expand(27, -1), 64 + answers], dim=1)
    logits = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)(ids).logits[:, -4:-1, allowed]
    chances = (logits / 2).softmax(dim=2).gather(2, answers[..., None]).prod(dim=1)[:, 0].tolist()
    pairs = zip((64 + answers).tolist(), chances, strict=True)
    statistic = sum((seen[tuple(answer)] - count * chance) ** 2 / (count * chance) for answer, chance in pairs)
    assert (statistic < 54.05) == honest  # chi-squared with 26 degrees of freedom, at 0.001


@pytest.mark.parametrize("seed", range(20))
def test_a_lookup_drafts_what_followed_the_latest_longest_match(seed):
    rng, lookup = random.Random(seed), PromptLookup(5, 5, 2, 4)
    tokens = [rng.randrange(4) for _ in range(rng.randrange(1, 40))]
    for number in range(40):
        tokens.append(rng.randrange(4))
        runs = ((size, end) for size in (4, 3, 2) for end in range(len(tokens) - 1, size - 1, -1))
        source = next((end for size, end in runs if tokens[end - size : end] == tokens[-size:]), None)
        expected = [] if source is None else (tokens[source:] * 5)[:5]
        assert lookup.propose(SimpleNamespace(id=number, tokens=tokens), 0) == expected


def test_a_lookup_reads_each_token_once_and_stays_with_its_source():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    lookup, start = PromptLookup(3, 5, 2, 4), [*range(10), 77, *range(2, 10), 88]
    sequence = SimpleNamespace(id=0, tokens=Counting([*start, *range(100, 5000), *range(4)]))
    lookup.propose(sequence, 0)
    sequence.tokens += range(4, 10)
    sequence.tokens.reads = 0
    assert lookup.propose(sequence, 0) == [77, 2, 3]
    assert sequence.tokens.reads < 60


def test_the_length_follows_acceptance_and_load():
    lookup, rng = PromptLookup(8, 5, 2, 4), random.Random(0)
    copying = SimpleNamespace(id=0, tokens=[*range(50), *range(20)])
    assert [len(lookup.propose(copying, lookup.least_chance(streams))) for streams in (1, 8)] == [8, 2]
    assert lookup.least_chance(64) is None
    noise, lengths = SimpleNamespace(id=1, tokens=[]), []
    for _ in range(3000):
        noise.tokens.append(rng.randrange(30))
        lengths.append(len(lookup.propose(noise, lookup.least_chance(1))))
    assert sum(lengths[:100]) > 0
    assert sum(lengths[-1000:]) < 30

    slots = HeadSlots(4, 5)

    def mean_length(right):
        lengths = []
        for _ in range(3000):
            lengths.append(len(slots.propose(copying, slots.least_chance(1))))
            slots.observe(copying, lengths[-1], lengths[-1] * right)
        return sum(lengths[-100:]) / 100

    assert [math.floor(mean_length(right)) for right in (True, False, True)] == [4, 0, 4]


def test_a_card_keeps_memory_for_no_more_draws_than_a_step_gets(monkeypatch):
    card = SimpleNamespace(read=lambda: Reading(1 << 30, 1 << 30, 0), peak=lambda work: work() or 0)
    profiled, settings = [], Settings(speculative_config=NGRAM, max_model_len=64)
    monkeypatch.setattr(sizing, "heaviest_step", lambda ops, decoder, rows, drawn, *_: profiled.append(drawn))
    kind, head = FullCache(1, 2), SimpleNamespace(cache_kind=FullCache(1, 2), taps=[0, 1, 2])
    ops = SimpleNamespace(memory=card, warms_up=False, dtype=torch.bfloat16, cache_bytes_per_token=lambda _: 8)
    model = SimpleNamespace(decoder=SimpleNamespace(cache_kinds=[kind], config=SimpleNamespace(width=32, experts=None)))
    budgets, beside_head = (
        sizing.size_budgets(settings, ops, model, 64, sizing.LargestMedia(0, 1, list), h) for h in (None, head)
    )
    assert budgets.kv_cache_tokens * 8 - beside_head.kv_cache_tokens * 16 >= budgets.step_tokens * 96 * 2

    scheduler = Scheduler(budgets, PromptLookup(8, 10**6, 2, 4))
    for number in range(200):
        prompt = Prompt([7] * 12, Positions.consecutive(12))
        scheduler.add(Sequence(number, prompt, SamplingParams(), random.Random(0)))
    step = scheduler.schedule()
    scheduler.advance(step, [ChunkResult([7]) for _ in step.chunks])
    assert sum(len(chunk.samples) for chunk in scheduler.schedule().chunks) == profiled[0] == 512


def test_drafts_that_had_no_room_do_not_count_against_a_head(tiny_llama, tmp_path):
    config = {"model": eagle.build(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])}
    with LLM(tiny_llama, speculative_config=config, max_num_batched_tokens=1, **SMALL) as llm:
        llm.generate("abc", PARAMS[0])
        assert llm.engine.loop.scheduler.drafting._rates == HeadSlots(3, 5)._rates


def test_vllms_other_keys_are_accepted(tiny_llama, caplog):
    config = {"method": "ngram_gpu", "draft_tensor_parallel_size": 1, "max_model_len": 2048}
    with LLM(tiny_llama, speculative_config=config, **SMALL) as llm:
        assert isinstance(llm.engine.loop.scheduler.drafting, PromptLookup)
    assert caplog.text.count("speculative_config.max_model_len has no effect") == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_speculative_tokens": 3}, "method must be"),
        ({"method": "medusa"}, "method must be"),
        ({"method": "eagle3"}, "model must be the head's"),
        ({"method": "eagle3", "model": ""}, "model must be the head's"),
        ({"method": "ngram", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size must be 1"),
        ({"method": "ngram", "model": "x"}, "model must be absent"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens must be"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "prompt_lookup_min must be"),
        ({"method": "ngram", "num_speculative_token": 4}, "num_speculative_tokens"),
        ("ngram", "a dict"),
    ],
)
def test_a_bad_setting_is_refused(config, message):
    with pytest.raises(SettingError, match=message):
        LLM("unread", speculative_config=config)
