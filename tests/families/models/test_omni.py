"""The Omni thinkers against transformers, with the reference driven directly: sound, and sound inside video."""

import functools
import io
import shutil
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.core.errors import CheckpointError, RequestError
from mirada.prompt.inputs import Chat
from tests import tiny
from tests.support.driving import noise, scores
from tests.support.prompting import builder, processor, tiny_folder
from tests.tiny.families.audio.omni import with_speech

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

RATE = 16_000
NAMES = {"qwen2_5_omni": "Qwen2_5Omni", "qwen3_omni": "Qwen3OmniMoe"}
PARAMS = SamplingParams(seed=0, max_tokens=3, ignore_eos=True, logprobs=20, prompt_logprobs=20)
AS_IT_IS = {"min_pixels": 1, "do_sample_frames": False}
WITH_SOUND = {"use_audio_in_video": True}
EXACT = {"dtype": "float32", "device": "cpu", "threads": 1}


def sound(count, seed=0):
    """Noise whose loudness and colour change all the time, so that no two windows are alike."""
    random, time = np.random.default_rng(seed), np.arange(count) / RATE
    values = 0.2 * np.sin(2 * np.pi * (300 + 40 * seed + 250 * time) * time) + 0.02 * random.standard_normal(count)
    return (np.round(values * (1.1 + np.sin(7 * time)) * 2**15) / 2**15).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Film:
    frames: np.ndarray
    fps: Fraction
    samples: np.ndarray | None = None
    ticks: tuple[int, ...] | None = None
    """When each frame appears, in units of 1 / fps."""

    @functools.cached_property
    def file(self):
        """Without loss."""
        buffer = io.BytesIO()
        with av.open(buffer, "w", "mov") as out:
            video = out.add_stream("png", self.fps)
            video.height, video.width, video.pix_fmt = *self.frames.shape[1:3], "rgb24"
            if self.samples is not None:
                audio = out.add_stream("pcm_s16le", RATE, layout="mono")
                frame = av.AudioFrame.from_ndarray((self.samples[None] * 2**15).astype(np.int16), "s16", "mono")
                frame.sample_rate, frame.pts = RATE, 0
                out.mux(audio.encode(frame) + audio.encode())
            for tick, pixels in zip(self.ticks or range(len(self.frames)), self.frames, strict=True):
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts, frame.time_base = tick, 1 / self.fps
                out.mux(video.encode(frame))
            out.mux(video.encode())
        return buffer.getvalue()


def one_turn(parts, **video_options):
    def part(value):
        if isinstance(value, Film):
            return {"type": "video", "video": value.file, **video_options}
        if isinstance(value, np.ndarray):
            return {"type": "audio", "audio": (value, RATE)}
        return {"type": "text", "text": value} if isinstance(value, str) else {"type": "image", "image": value}

    return [{"role": "user", "content": list(map(part, parts))}]


def processed(folder, parts, short=True, **video_options):
    """By the reference, which is told each clip's rate, and which sound belongs to which clip."""
    theirs, films = processor(folder), [part for part in parts if isinstance(part, Film)]
    tracks = [(part.samples, films.index(part)) if isinstance(part, Film) else (part, None) for part in parts]
    tracks = [(samples, film) for samples, film in tracks if isinstance(samples, np.ndarray)]
    given = {"images": [part for part in parts if isinstance(part, Image.Image)] or None}
    given["audio"] = [samples for samples, _ in tracks] or None
    if films:
        given |= {"videos": [film.frames for film in films], "fps": float(films[0].fps), **video_options}
    if any(film.samples is not None for film in films):
        given |= {"load_audio_from_video": True, "audio_from_video_indices": [film for _, film in tracks]}
    if tracks and short:  # Qwen2.5-Omni's pads to 300 seconds, which is slow
        given["audio_kwargs"] = {"max_length": 10 * RATE}
    text = theirs.apply_chat_template(one_turn(parts), add_generation_prompt=True)
    return theirs(text=[text], return_tensors="pt", **given)


class Family:
    def __init__(self, name, folder, llm):
        self.name, self.folder, self.llm, self.side = name, folder, llm, 28 if name == "qwen2_5_omni" else 32
        self.model = getattr(transformers, f"{NAMES[name]}ThinkerForConditionalGeneration").from_pretrained(folder)

    def picture(self, seed=0):
        return noise(seed, 3 * self.side, 2 * self.side)

    def film(self, count, fps, samples=None, seed=0, **more):
        frames = np.stack([self.picture(100 * seed + index) for index in range(count)])
        return Film(frames, Fraction(fps), None if samples is None else sound(samples, seed), **more)

    def ask(self, parts, llm=None, **changes):
        banned = dict.fromkeys(self.llm.engine.prompts.media_ids, -100.0)  # the reference would try to fill them
        params = SamplingParams(**vars(PARAMS) | {"logit_bias": banned} | changes)
        return (llm or self.llm).chat(one_turn(parts, **AS_IT_IS), params, mm_processor_kwargs=WITH_SOUND)[0]

    def prompt(self, parts, **options):
        return builder(self.folder).build(Chat(messages=one_turn(parts, **AS_IT_IS | WITH_SOUND | options)))

    def positions(self, inputs):
        """One item at a time: in one call, the reference takes either all clips to have sound, or none."""
        config, ids = self.model.config, inputs["input_ids"][0]
        cuts = [index + 1 for index, token in enumerate(ids) if token == config.vision_end_token_id]
        mask = inputs.get("feature_attention_mask", torch.empty(0, 0))
        images, videos, lengths = inputs.get("image_grid_thw"), inputs.get("video_grid_thw"), mask.sum(1)
        spacing, pieces, at = inputs.get("video_second_per_grid"), [], 0
        for piece in ids.tensor_split(cuts):
            has_image, has_video = (int(token in piece) for token in (config.image_token_id, config.video_token_id))
            heard = bool(has_video and piece[-2] == config.audio_end_token_id)
            given = piece[None], images, videos, torch.ones(1, len(piece)), heard, lengths, spacing
            pieces.append(self.model.model.get_rope_index(*given)[0] + at)
            at, lengths = pieces[-1][..., -1].max() + 1, lengths[(piece == config.audio_start_token_id).sum() :]
            images, videos = images[1:] if has_image else images, videos[1:] if has_video else videos
        return torch.cat(pieces, dim=2)

    @torch.inference_mode()
    def check(self, parts, output, by_item=False):
        inputs, [answer] = dict(processed(self.folder, parts, do_resize=False)), output.outputs
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        inputs["input_ids"] = torch.tensor([output.prompt_token_ids + answer.token_ids[:-1]])
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs.pop("mm_token_type_ids", None)
        if by_item:
            inputs["position_ids"] = self.positions(inputs)
        heard = any(isinstance(part, Film) and part.samples is not None for part in parts)
        expected = self.model(**inputs, use_audio_in_video=heard, use_cache=False).logits[0].log_softmax(-1)
        entries = [*(output.prompt_logprobs or [None])[1:], *answer.logprobs]
        assert expected.std(dim=1).min() > 1, "such flat logits hide a fault"
        rows = expected[-len(entries) :].tolist()
        errors = [abs(row[id] - v.logprob) for row, entry in zip(rows, entries, strict=True) for id, v in entry.items()]
        assert max(errors) < 1e-3


@pytest.fixture(scope="module", params=NAMES)
def family(request, tmp_path_factory):
    folder = tiny_folder(request.param, tmp_path_factory)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on such small tensors, more only wait for each other
    with LLM(folder, **EXACT, enable_mm_embeds=True) as llm:
        yield Family(request.param, folder, llm)
    torch.set_num_threads(threads)


def test_image_with_audio(family):
    parts = ["Is", family.picture(), "like", sound(50_001), "or", family.picture(1), "?"]
    family.check(parts, family.ask(parts))


# Under a piece; a whole window; tails that make no token, one token, and part of a piece.
@pytest.mark.parametrize("count", [330, 9_000, 32_000, 32_200, 32_400, 75_555])
def test_audio(family, count):
    parts = [sound(count), "What is said?"]
    family.check(parts, output := family.ask(parts))
    assert output.media[0]["units"] == len({placement.unit for placement in family.prompt(parts).placements})


def test_video(family):
    parts = [family.film(5, "1.5"), "What happens?"]
    family.check(parts, family.ask(parts))


@pytest.mark.parametrize(
    ("count", "fps", "samples"),
    [(8, 2, 64_000), (7, "1.5", 90_001), (4, "0.4", 150_000), (18, 3, 20_000)],
    ids=["even", "fractional times and longer sound", "groups over a turn apart", "shorter sound"],
)
def test_audio_in_video(family, count, fps, samples):
    parts = [family.picture(), "and", family.film(count, fps, samples), "What happens?"]
    family.check(parts, output := family.ask(parts))
    assert output.media[1]["duration"] == samples / RATE


@pytest.mark.parametrize("silent", [0, 1])
def test_two_clips_of_which_one_is_silent(family, silent):
    first, second = (family.film(6, 2, None if index == silent else 47_000, seed=index) for index in range(2))
    parts = [first, "then", second, "Compare."]
    family.check(parts, output := family.ask(parts), by_item=True)
    assert [bool(item["warnings"]) for item in output.media] == [index == silent for index in range(2)]


def test_audio_beside_a_clip_with_sound(family):
    parts = [sound(32_000, 3), family.film(4, 2, 32_000), "Alike?"]
    family.check(parts, family.ask(parts))


def test_chunks_that_end_inside_the_interleaved_span_and_the_prefix_cache(family):
    film = family.film(8, 2, 60_000, seed=5)
    with LLM(family.folder, **EXACT, max_num_batched_tokens=7, max_num_seqs=2) as llm:
        family.check([film, "What?"], family.ask([film, "What?"], llm))
        family.check([film, "Who?"], again := family.ask([film, "Who?"], llm, prompt_logprobs=None))
        assert again.num_cached_tokens > again.media[0]["tokens"] - 16
        assert again.media[0]["units_encoded"] == 0
        # The same frames, and the same sound for two seconds: the hit ends inside the span.
        other = Film(film.frames, film.fps, np.concatenate([film.samples[:40_000], film.samples[:39_999:-1]]))
        family.check([other, "Who?"], partly := family.ask([other, "Who?"], llm, prompt_logprobs=None))
        assert 16 < partly.num_cached_tokens < partly.media[0]["tokens"]
        assert partly.media[0]["units_encoded"] == 1


@torch.inference_mode()
def test_a_unit_gives_the_same_bits_in_a_mixed_batch_as_alone(family):
    def encode(units):
        job = model.encode(units)
        try:
            while True:
                next(job)
        except StopIteration as finished:
            return torch.stack(finished.value.parts)

    model = family.llm.engine.loop.runner.encoder._model
    prompt = family.prompt([sound(40_000, 7), family.picture(7), sound(700, 8), family.picture(8)])
    units = [placement.unit for placement in prompt.placements]
    assert torch.equal(encode(units), torch.cat([encode([unit]) for unit in units], dim=1))


def test_one_sample_is_answered(family):
    output = family.ask([np.array([0.5], np.float32), "What?"])
    assert output.media[0]["tokens"] == 1
    assert np.isfinite([value for entry in scores(output) for value in entry.values()]).all()


@pytest.mark.long
def test_audio_past_the_references_300_seconds_is_used_whole(family):
    samples = np.tile(sound(2 * RATE), 152)
    samples[-RATE:] /= 2
    prompt = family.prompt([samples])
    assert prompt.media[0].tokens == 304 * (25 if family.name == "qwen2_5_omni" else 13)
    middle, before, last = (prompt.placements[index].unit.key for index in (5, -2, -1))
    assert middle == before != last


def assert_same(prompt, expected):
    assert prompt.token_ids == expected.token_ids
    assert np.array_equal(prompt.positions.prompt, expected.positions.prompt)
    assert [(p.start, p.unit.key) for p in prompt.placements] == [(p.start, p.unit.key) for p in expected.placements]


def test_start_and_end_cut_frames_and_sound_alike(family):
    film = family.film(12, 2, 6 * RATE)
    part = Film(film.frames[3:9], film.fps, film.samples[24_000:72_000])
    assert_same(family.prompt([film], start=1.5, end=4.5), family.prompt([part]))
    asked = Chat(messages=one_turn([film.samples]), mm_processor_kwargs={"start": 1.5, "end": 4.5})
    assert_same(builder(family.folder).build(asked), family.prompt([part.samples]))
    with pytest.raises(RequestError, match="start must be before the end of the audio"):
        builder(family.folder).build(Chat(messages=one_turn([film.samples]), mm_processor_kwargs={"start": 6}))
    late = family.prompt([Film(film.frames, film.fps, film.samples[:RATE])], start=1.5, end=4.5)
    assert_same(late, family.prompt([Film(part.frames, film.fps)]))
    assert "only its pictures" in late.media[0].warnings[0]


def test_uneven_frames_stand_beside_the_sound_of_their_own_time(family):
    prompt = family.prompt([family.film(6, 2, 10 * RATE, ticks=(0, 1, 2, 3, 16, 17))])
    seen = [placement.start for placement in prompt.placements if not placement.unit.is_sound and not placement.offset]
    times = prompt.positions.prompt[0, seen] - prompt.positions.prompt[0, seen[0]]
    per_second = 25 if family.name == "qwen2_5_omni" else 13
    assert np.abs(times - np.array([0, 1, 8]) * per_second).max() < 1e-3


def test_use_audio_in_video_of_an_engine_a_request_and_a_part(family):
    def hears(llm, request, **part):
        return "duration" in llm.plan(one_turn([film], **part), mm_processor_kwargs=request)["media"][0]

    film, without = family.film(2, 2, RATE), {"use_audio_in_video": False}
    assert not hears(family.llm, {})
    assert hears(family.llm, without, **WITH_SOUND)
    assert hears(family.llm, {"load_audio_from_video": True})
    with LLM(family.folder, **EXACT, mm_processor_kwargs=WITH_SOUND) as llm:
        assert hears(llm, {"fps": 1})
        assert not hears(llm, without)
    with pytest.raises(RequestError, match="use_audio_in_video must be"):
        hears(family.llm, {"use_audio_in_video": "yes"})


def test_a_budget_shrinks_the_frames_and_never_the_sound(family):
    film = family.film(8, 2, 4 * RATE)
    whole = family.prompt([film]).media[0]
    fitted = family.prompt([film], max_media_tokens=whole.tokens - 10).media[0]
    assert fitted.sound == whole.sound
    assert fitted.tokens <= whole.tokens - 10


def of_the_prompt(output):
    return [
        entry[id].logprob for entry, id in zip(output.prompt_logprobs, output.prompt_token_ids, strict=True) if entry
    ]


def raw(family, parts):
    return processor(family.folder).apply_chat_template(one_turn(parts), add_generation_prompt=True)


@torch.inference_mode()
def test_features_and_embeddings_stand_for_the_samples(family):
    def logprobs(**media):
        [output] = family.llm.generate({"prompt": raw(family, parts), "multi_modal_data": media}, PARAMS)
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        return of_the_prompt(output)

    parts = [sound(40_000), family.film(6, "1.5"), sound(40_000, 1), "Which?"]
    inputs = processed(family.folder, parts, do_resize=False)
    video = {name: inputs[name] for name in ("pixel_values_videos", "video_grid_thw", "video_second_per_grid")}
    features = {name: inputs[name] for name in ("input_features", "feature_attention_mask")}
    rows = family.model.get_audio_features(**features).last_hidden_state
    joined = {"audio_embeds": rows, "audio_feature_lengths": features["feature_attention_mask"].sum(1)}
    expected = of_the_prompt(family.ask(parts))
    for audio in (features, joined, list(rows.chunk(2))):
        assert logprobs(audio=audio, video=video) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(RequestError, match="audio_embeds must be as many rows"):
        logprobs(audio=joined | {"audio_embeds": rows[1:]}, video=video)


def test_expanded_token_ids_are_expanded_once(family):
    film = family.film(4, 2, 40_000)
    expected = family.prompt(parts := [sound(999), film, film.samples])
    media = {"video": film.file, "audio": [(parts[0], RATE), (film.samples, RATE)]}
    for ids in (processor(family.folder).tokenizer.encode(raw(family, parts)), expected.token_ids):
        request = {"prompt_token_ids": ids, "multi_modal_data": media, "mm_processor_kwargs": AS_IT_IS | WITH_SOUND}
        assert_same(builder(family.folder).build(request), expected)


def _without_the_wrapper(weights):
    weights.update({name.removeprefix("thinker."): weights.pop(name) for name in list(weights)})


def _nested(weights):
    for name in list(weights):
        inner = name.removeprefix("thinker.").replace("model.", "language_model.")
        weights["thinker." + "model." * ("lm_head" not in name) + inner] = weights.pop(name)


def _thinker_alone(config):
    [architecture], thinker = config["architectures"], config["thinker_config"]
    config.clear()
    config.update(thinker, architectures=[architecture.replace("For", "ThinkerFor")])


@pytest.mark.parametrize("spelling", ["published", "nested", "alone"])
def test_every_spelling_of_a_checkpoint_gives_the_same(family, spelling, tmp_path):
    folder = shutil.copytree(family.folder, tmp_path / "model")
    tiny.edit_weights(folder, {"published": with_speech, "nested": _nested, "alone": _without_the_wrapper}[spelling])
    if spelling == "published":
        tiny.RECIPES[family.name].to_old_config(folder)
    if spelling == "alone":
        tiny.edit_json(folder / "config.json", _thinker_alone)
    parts = [family.film(2, 2, RATE), "What?"]
    with LLM(folder, **EXACT, cache_dir=tmp_path / "cache") as llm:
        assert scores(family.ask(parts, llm)) == scores(family.ask(parts))


def test_awq_equals_the_rounded_weights(tmp_path):
    sizes = {"audio": {"d_model": 32}}
    plain, packed = (tiny.build("qwen2_5_omni", tmp_path / str(n), awq_group=n, **sizes) for n in (None, 32))
    answers = []
    for folder in (packed, tiny.awq.rounded(plain, 32, tmp_path / "rounded")):
        with LLM(folder, **EXACT) as llm:
            answers.append(of_the_prompt(llm.chat(one_turn([sound(9_000), noise(0), "What?"]), PARAMS)[0]))
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)


def test_a_stray_tensor_beside_the_talker_is_still_refused(family, tmp_path):
    folder = shutil.copytree(family.folder, tmp_path / "model")
    tiny.edit_weights(folder, lambda weights: weights.update({"talker_head.weight": torch.ones(2)}))
    with pytest.raises(CheckpointError, match=r"talker_head\.weight"):
        LLM(folder, **EXACT)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"audio_config": {"output_dim": 48}}, "output_dim"),
        ({"thinker_config": {"audio_config": {"n_window": 25}}}, "n_window"),
        ({"audio_config": {"num_mel_bins": 80}}, "feature_size"),
        ({"num_key_value_heads": 3}, "thinker_config.text_config.num_key_value_heads"),
    ],
)
def test_a_config_that_would_be_run_wrongly_is_refused(family, overrides, key):
    with pytest.raises(CheckpointError, match=f"{key} must be"):
        LLM(family.folder, **EXACT, hf_overrides=overrides)
