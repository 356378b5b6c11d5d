"""Positions on three axes: they follow the clock, and hold however the work is cut up."""

import dataclasses

import numpy as np
import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.families.parts.vision.positions import TokenGrid, grid_positions
from mirada.families.qwen2_5_vl.layout import Qwen25VlLayout
from mirada.ops.cpu import instruction_sets
from tests.engine.test_same_result import PLAIN, STORY, numbers_of
from tests.samples.clips import clip, numbered
from tests.support.driving import metric, noise, with_images
from tests.support.prompting import IMAGE, VIDEO, builder, frames, tiny_folder, with_video

ONE = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
TABLE = {1: (4.0, np.arange(0, 128, 4), 125), 30: (0.13333, np.repeat(range(5), [8, 7, 8, 7, 2]), 5)}


@pytest.fixture
def timed(tmp_path_factory):
    return tiny_folder("qwen2_5_vl", tmp_path_factory)


def clip_of_64(fps, as_file):
    if as_file:
        video = clip([numbered(number, (56, 56)) for number in range(64)], fps)
        return with_video(video, STORY + VIDEO + "What?", do_sample_frames=False)
    return with_video((frames(64, (56, 56)), {"fps": fps}), STORY + VIDEO + "What?")


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("fps", TABLE)
def test_time_follows_the_clock(timed, fps, as_file):
    (factor, times, after), prompt = TABLE[fps], builder(timed).build(clip_of_64(fps, as_file))
    start, length = len(STORY) + 1, len(prompt.token_ids)
    assert prompt.media[0].temporal_factor == pytest.approx(factor, abs=1e-5)
    block = np.array([times.repeat(4), [0, 0, 1, 1] * 32, [0, 1] * 64]) + start
    text = [np.arange(start), start + after + np.arange(length + 3 - start - 128)]
    expected = np.concatenate([np.tile(text[0], (3, 1)), block, np.tile(text[1], (3, 1))], axis=1)
    assert np.array_equal(prompt.positions.between(0, length + 3), expected)


@pytest.mark.parametrize("as_file", [False, True])
def test_two_rates_share_no_kv_once_they_differ(timed, as_file):
    prompts = [clip_of_64(fps, as_file) for fps in (1, 30)]
    with LLM(timed) as llm:
        slow, fast, again = (llm.generate(prompt, ONE)[0] for prompt in (*prompts, prompts[1]))
        llm.reset_prefix_cache()
        [alone] = llm.generate(prompts[1], ONE)
    assert [round(output.media[0]["temporal_factor"], 4) for output in (slow, fast)] == [4.0, 0.1333]
    assert slow.prompt_token_ids == fast.prompt_token_ids
    assert fast.num_cached_tokens == (len(STORY) + 1 + 4) // 16 * 16 < again.num_cached_tokens
    logprobs = [output.outputs[0].cumulative_logprob for output in (fast, alone, slow)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4) and abs(logprobs[0] - logprobs[2]) > 1e-3


def test_the_factor_stays_in_float32(timed):
    prompt = builder(timed).build(with_video((np.broadcast_to(frames(1, (56, 56)), (768, 56, 56, 3)), {"fps": 30})))
    times, factor = prompt.positions.prompt[0, 1:-1:4] - 1, 2 * torch.tensor(2 / 30)
    assert times.tolist() == (torch.arange(384) * factor).floor().tolist()
    assert sum(times != (torch.arange(384) * factor.bfloat16().float()).floor().numpy()) == 22


def test_text_after_a_fractional_grid():
    positions = grid_positions(5, [TokenGrid(1, [0, 7.5], 1, 1)])
    assert positions.between(0, 6).tolist() == [[0, 1, 8.5, 9.5, 10.5, 11.5], *[[0, 1, 1, 9.5, 10.5, 11.5]] * 2]


@pytest.mark.parametrize("kernels", [*instruction_sets()[:1], "reference"])
def test_fractional_positions_reach_the_rotary(timed, monkeypatch, kernels):
    """Attention sees only distances: a shift of all positions changes nothing, and a stretch does."""
    own = Qwen25VlLayout.positions

    def logprobs(shift=0.0, stretch=1.0):
        def moved(*arguments):
            positions = own(*arguments)
            return dataclasses.replace(positions, prompt=positions.prompt * stretch + shift, offset=shift)

        monkeypatch.setattr(Qwen25VlLayout, "positions", moved)
        [output] = llm.generate("abcdefgh", ONE.clone(max_tokens=4, ignore_eos=True, prompt_logprobs=0))
        return numbers_of([output])[1]

    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    with LLM(timed, device="cpu", dtype="float32") as llm:
        plain = logprobs()
        np.testing.assert_allclose(logprobs(shift=0.5), plain, rtol=0, atol=1e-4)
        assert np.abs(logprobs(stretch=1.06) - plain).max() > 1e-2  # no position moves by half


PICTURE, FILM = noise(1, 96, 128), (frames(6, (96, 64)), {"fps": 1})
PROMPTS = [
    with_images(f"Look: {IMAGE} What is it?", PICTURE),
    with_video(FILM, f"See {VIDEO} and then?"),
    {"prompt": f"{VIDEO}{IMAGE}?", "multi_modal_data": {"video": (FILM[0][:4], {"fps": 9}), "image": noise(2, 90, 60)}},
    STORY,
]
PARAMS = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module", params=["qwen2_5_vl", "qwen3_vl_moe"])
def engine(request, tmp_path_factory):
    if not instruction_sets():
        pytest.skip("the native kernels were not built")
    folder, threads = tiny_folder(request.param, tmp_path_factory), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRADA_KERNELS", instruction_sets()[0])
        yield lambda **changes: LLM(folder, device="cpu", **PLAIN | changes)
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def expected(engine):
    with engine() as llm:
        return [llm.generate(prompt, PARAMS)[0] for prompt in PROMPTS]


def assert_equal_bits(outputs, expected):
    (exact, values), (wanted_exact, wanted_values) = numbers_of(outputs), numbers_of(expected)
    assert (exact, values.tolist()) == (wanted_exact, wanted_values.tolist())


@pytest.mark.parametrize("size", [1, 5, 16, 1024])
def test_chunked_and_batched(engine, expected, size):
    """The picture is 12 or 15 tokens and a frame pair 6, so the small chunks end inside them."""
    with engine(max_num_batched_tokens=size, enforce_eager=False, threads=2) as llm:
        assert_equal_bits(llm.generate(PROMPTS, PARAMS), expected)


@pytest.mark.parametrize("tail", [1, 2, 4])
def test_a_prefix_hit_with_a_short_tail(engine, tail):
    """The last token is the end marker, so the longer tails begin inside the media."""
    with engine() as plain, engine(enable_prefix_caching=True, enforce_eager=False) as llm:
        for prompt in (with_images(IMAGE, PICTURE), with_video(FILM)):
            padding = (tail - len(plain.generate(prompt, ONE)[0].prompt_token_ids)) % 16 + 16
            prompt["prompt"] = "x" * padding + prompt["prompt"]
            llm.generate(prompt, ONE)
            llm.reset_mm_cache()
            [output] = llm.generate(prompt, PARAMS)
            assert output.num_cached_tokens == len(output.prompt_token_ids) - tail
            assert_equal_bits([output], plain.generate(prompt, PARAMS))


@pytest.mark.parametrize("cached", [False, True])
def test_preempted(engine, expected, cached):
    with engine() as llm:
        bytes_per_token = sum(
            map(llm.engine.loop.runner.ops.cache_bytes_per_token, llm.engine.loop.runner._decoder.cache_kinds)
        )
    room = max(len(output.prompt_token_ids) for output in expected) + 64
    small = {"kv_cache_memory_bytes": room * bytes_per_token, "max_num_batched_tokens": 20, "enforce_eager": False}
    with engine(enable_prefix_caching=cached, **small) as llm:
        assert_equal_bits(llm.generate(PROMPTS * 2, PARAMS), expected * 2)
        assert metric(llm, "num_preemptions") > 0
