"""Every way that sound enters a prompt gives the same prompt, and is cached, limited and refused like other media."""

import base64
import io
import json

import av
import httpx
import numpy as np
import pytest

from mirada import LLM, SamplingParams
from mirada.cli.main import run
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.media.audio.file import AudioFile
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.prompt.media.budget import largest_units
from mirada.prompt.media.cache import MediaCache
from tests.samples.clips import clip, played
from tests.samples.recordings import RATE, as_integers, recording, talkie, tones, wav
from tests.support.driving import noise
from tests.support.prompting import builder, frames, processor, tiny_folder
from tests.support.serving import about, refusal, serving

AUDIO, VIDEO, IMAGE = "<|AUDIO|>", "<|VIDEO|>", "<|IMAGE|>"
FILE, OTHER = wav(tones(3)), wav(tones(3, pitch=900))
SAMPLES = as_integers(tones(3)) / np.float32(2**15)
WITH_SOUND = {"use_audio_in_video": True}
PARAMS = SamplingParams(temperature=0, max_tokens=1, logprobs=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("qwen2_5_omni", tmp_path_factory)


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder, enable_mm_embeds=True) as served:
        yield served


def caching(folder, **settings):
    return Frontend(str(folder), Settings(**settings), MediaCache(1 << 28)).prompts


def coded(data):
    return base64.b64encode(data).decode()


def raw(text=AUDIO, options=None, uuids=None, **media):
    return {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": options, "multi_modal_uuids": uuids}


def chat(*parts, **options):
    return Chat(messages=[{"role": "user", "content": list(parts)}], mm_processor_kwargs=options)


def audio(data=FILE, **options):
    return {"type": "audio", "audio": data, **options}


def content(prompt):
    return prompt.token_ids, [(p.start, p.length, p.offset, p.unit.key) for p in prompt.placements]


def test_every_spelling_gives_the_same_prompt(folder, tmp_path):
    (path := tmp_path / "speech").write_bytes(FILE)
    url, build = f"data:audio/mp3;base64,{coded(FILE)}", builder(folder).build
    expected = content(build(chat(audio((SAMPLES, RATE)))))
    for part in [
        {"type": "input_audio", "input_audio": {"data": coded(FILE), "format": "mp3"}},
        {"type": "input_audio", "input_audio": {"data": url, "format": None}},
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "audio_url", "audio_url": path.as_uri()},
        {"type": "audio", "path": str(path)},
        audio(recording(SAMPLES)),
    ]:
        assert content(build(chat(part))) == expected
    expected = content(build(raw(audio=FILE)))
    for item in [(SAMPLES, RATE), [SAMPLES, RATE], [(SAMPLES, np.int64(RATE))], (SAMPLES.tolist(), RATE), [path]]:
        assert content(build(raw(audio=item))) == expected
    assert content(build(raw(audio=OTHER))) != expected


def test_items_of_all_kinds_keep_their_order(folder):
    media = {"audio": [FILE, wav(tones(1))], "image": noise(0), "video": clip(4, 2)}
    prompt = builder(folder).build(raw(AUDIO + IMAGE + "and" + AUDIO + VIDEO, **media))
    shown = [(plan.type, plan.duration) for plan in prompt.media]
    assert shown == [("audio", 3), ("image", None), ("audio", 1), ("video", None)]
    assert [placement.unit.is_sound for placement in prompt.placements][:4] == [True, True, False, True]


def test_start_and_end(folder):
    build = caching(folder).build
    for first in (0, 1):  # of one length, so that only the place tells them apart
        expected = content(builder(folder).build(chat(audio((SAMPLES[first * RATE : (first + 2) * RATE], RATE)))))
        assert content(build(chat(audio(start=first, end=first + 2)))) == expected
        assert content(build(chat(audio(start=first), start=0.5, end=first + 2))) == expected
        reading = {"audio": {"start": first, "end": first + 2, "audio_backend": "pyav"}}
        assert content(build(Chat(messages=chat(audio()).messages, media_io_kwargs=reading))) == expected
    assert build(chat(audio(start=2, end=1e300))).media[0].duration == 1


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (chat(audio(start=3)), r"content\[0\]: start must be before the end of the audio, at 3 seconds"),
        (chat(audio(start=2, end=1)), "start must be before end"),
        (chat(audio(end="1")), "end must be a number"),
        (chat(audio(strat=1)), "did you mean 'start'"),
        (chat(audio(max_media_tokens=74)), "at least 75 for this item"),
        (chat(audio(), max_media_tokens=74), "at least 75 for this prompt's media"),
        (chat({"type": "input_audio", "input_audio": {"data": "/etc/speech.wav"}}), "not valid base64"),
        (chat({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}), "has no input_audio"),
        (chat({"type": "input_audio", "input_audio": {"data": 3}}), "data must be base64"),
        (chat({"type": "video", "video": clip(2), "audio": FILE}), "do not ask for its sound"),
        (chat({"type": "video", "video": FILE}), "not a video"),
        (raw(audio=SAMPLES), r"audio\[0\]: audio samples need their rate"),
        (raw(audio=SAMPLES.tolist()), "need their rate"),
        (raw(audio=np.stack([SAMPLES] * 2)), "need their rate"),
        (raw(audio=(SAMPLES, None)), "need their rate"),
        (raw(audio=(SAMPLES, "16000")), "rate"),
        (raw(audio=[FILE, FILE]), "1 audio placeholder"),
    ],
)
def test_refusals(request_, cause, folder):
    with pytest.raises(RequestError, match=cause):
        builder(folder).build(request_)


def test_limits_and_faults_are_found_before_anything_runs(folder):
    with pytest.raises(RequestError, match=r"media_limits\.audio_seconds"):
        caching(folder, media_limits={"audio_seconds": 2}).plan(raw(audio=FILE))
    with pytest.raises(RequestError, match="limit_mm_per_prompt allows 1"):
        caching(folder, limit_mm_per_prompt={"audio": 1}).plan(raw(AUDIO * 2, audio=[FILE, FILE]))
    prompts, spoilt = caching(folder), recording(SAMPLES * np.nan, format="wav", codec="pcm_f32le")
    with pytest.raises(RequestError, match="not finite"):
        prompts.plan_prompt(prompts.parse(raw(audio=spoilt))).check()


def test_a_budget_shrinks_pictures_around_the_sound(folder):
    picture, film = {"type": "image", "image": noise(0, 224, 224)}, talkie({0: SAMPLES}, frames=2)
    sound, seen = builder(folder).build(chat(audio(), picture, max_media_tokens=85)).media
    assert (sound.tokens, sound.warnings, seen.tokens) == (75, (), 9)
    asked = chat({"type": "video", "video": film}, picture, max_media_tokens=85, **WITH_SOUND)
    heard, seen = builder(folder).build(asked).media
    assert (heard.duration, heard.tokens, seen.tokens) == (3, 76, 9)


def test_a_clip_is_heard_only_when_asked_whatever_was_cached(folder):
    build, film = caching(folder).build, talkie({0: SAMPLES})
    heard = [build(raw(VIDEO, options, video=film)).media[0].duration for options in ({}, WITH_SOUND, {}, WITH_SOUND)]
    assert heard == [None, 3, None, 3]
    for silent in (clip(4, 2), (frames(4), {"fps": 2})):
        for _ in range(2):
            [plan] = build(raw(VIDEO, WITH_SOUND, video=silent)).media
            assert "only the video's pictures" in plan.warnings[0]
        assert build(raw(VIDEO, video=silent)).media[0].warnings == ()


def test_a_videos_sound_is_never_left_out_without_a_word(folder, tmp_path_factory):
    def warnings(build, video, **options):
        return " ".join(build(chat({"type": "video", "video": video}, **options)).media[0].warnings)

    hearing, deaf = caching(folder).build, caching(tiny_folder("qwen2_5_vl", tmp_path_factory)).build
    film = talkie({0: SAMPLES})
    for _ in range(2):  # the second time from the cache
        assert "sound is left out; set use_audio_in_video" in warnings(hearing, film)
        assert "sound is left out, since this model takes no audio" in warnings(deaf, film)
    assert not warnings(hearing, film, use_audio_in_video=False) and not warnings(hearing, film, **WITH_SOUND)
    assert not warnings(deaf, clip(4, 2))


def test_a_videos_sound_may_come_as_an_audio_item(folder):
    prompts, film, options = caching(folder), talkie({0: SAMPLES}), WITH_SOUND
    expected = content(prompts.build(raw(AUDIO + VIDEO + AUDIO, options, video=film, audio=[OTHER, OTHER])))
    uuids = {"video": "v", "audio": ["a", "b", None]}
    apart = raw(AUDIO + VIDEO + AUDIO, options, uuids, video=talkie({}), audio=[OTHER, (SAMPLES, RATE), OTHER])
    assert content(prompts.build(apart)) == expected
    assert content(prompts.build(raw(apart["prompt"], options, uuids, audio=[None, None, OTHER]))) == expected
    own = prompts.build(raw(VIDEO, options, video=film))
    assert content(prompts.build(raw(VIDEO, options, video=film, audio=OTHER))) != content(own)
    expanded = raw(None, options, video=film, audio=FILE) | {"prompt_token_ids": own.token_ids}
    assert content(prompts.build(expanded)) == content(own)


@pytest.mark.parametrize("order", [1, -1])
def test_expanded_ids_of_a_video_with_sound_beside_a_recording(folder, order):
    build, film = builder(folder).build, talkie({0: SAMPLES})
    text = "and".join([f"<|vision_bos|>{VIDEO}<|vision_eos|>", f"<|audio_bos|>{AUDIO}<|audio_eos|>"][::order])
    expected = build(raw(text, WITH_SOUND, video=film, audio=OTHER))
    for media in ({"video": film, "audio": OTHER}, {"video": talkie({}), "audio": [FILE, OTHER][::order]}):
        assert content(build(raw(None, WITH_SOUND, **media) | {"prompt_token_ids": expected.token_ids})) == content(
            expected
        )


def test_a_damaged_video_is_planned_again_with_its_sound(folder):
    film = talkie({0: SAMPLES})
    with av.open(io.BytesIO(film)) as file:
        spoilt = bytes([packet for packet in file.demux(video=0) if packet.size][3])
    film = film.replace(spoilt, b"\xff" * len(spoilt))
    [plan] = builder(folder).build(raw(VIDEO, WITH_SOUND | {"do_sample_frames": False}, video=film)).media
    assert len(set(plan.timestamps)) == len(played(film)) < 8
    assert plan.duration == 3
    assert "damaged" in plan.warnings[0]


def test_a_video_with_sound_is_not_pruned(folder):
    request = raw(VIDEO, WITH_SOUND, video=talkie({0: SAMPLES}))
    prompt = caching(folder, video_pruning_rate=0.5).build(request)
    assert content(prompt) == content(builder(folder).build(request))
    assert prompt.media[0].warnings == ("video_pruning_rate does not apply to a video with sound",)


def test_a_uuid_keeps_the_samples_as_they_were(folder):
    build, samples = caching(folder).build, SAMPLES.copy()
    expected = content(build(chat(audio((samples, RATE), uuid="u"))))
    samples[:] = 0
    assert content(build(chat({"type": "input_audio", "input_audio": {"data": ""}, "uuid": "u"}))) == expected


def test_a_known_recording_is_neither_decoded_nor_encoded_again(folder, tmp_path, monkeypatch):
    def ask(llm):
        [output] = llm.generate(raw(audio=FILE), PARAMS)
        return output.media[0]["units_encoded"], output.outputs[0].logprobs, output.timings["media_decode_time"]

    settings = {"cache_dir": str(tmp_path), "enable_prefix_caching": False, "threads": 1}
    with LLM(folder, **settings) as llm:
        encoded, expected, decoding = ask(llm)
        assert (encoded, decoding > 0) == (2, True)
        monkeypatch.setattr(AudioFile, "samples", None)
        assert ask(llm) == (0, expected, 0)
    with LLM(folder, **settings) as llm:
        assert ask(llm)[:2] == (0, expected)


def test_the_memory_profile_has_a_unit_of_sound(folder):
    options = builder(folder).options
    [unit] = largest_units(options, 1000, {"image": 0, "video": 0})
    assert unit.data.shape == (200, 128)


def test_features_in_a_padded_batch_or_end_to_end(folder):
    clips = [SAMPLES, SAMPLES[:RATE]]
    made = processor(folder).feature_extractor(clips, sampling_rate=RATE, return_attention_mask=True)
    features, mask = made["input_features"], made["attention_mask"]
    expected = builder(folder).build(raw(AUDIO * 2, audio=[(samples, RATE) for samples in clips]))
    joined = np.hstack([features[0, :, :300], features[1, :, :100]])
    for given in [
        {"input_features": features, "feature_attention_mask": mask},
        {"input_audio_features": joined, "audio_feature_lengths": [300, 100]},
        [{"input_features": features[0, :, :300]}, {"input_features": features[1], "input_features_mask": mask[1]}],
    ]:
        prompt = builder(folder).build(raw(AUDIO * 2, audio=given))
        assert prompt.token_ids == expected.token_ids
        for ours, theirs in zip(prompt.placements, expected.placements, strict=True):
            np.testing.assert_allclose(ours.unit.data, theirs.unit.data, atol=1e-3)
    for given, cause in [
        ({"feature_attention_mask": mask[:, ::-1]}, "ones and then zeros"),
        ({"audio_feature_lengths": [300, 3001]}, "within the frames"),
        ({"feature_attention_mask": mask[:1]}, "within the frames"),
        ({"input_features": features[:, :80]}, "of shape"),
        ({"input_features": features * np.inf}, "not finite"),
    ]:
        with pytest.raises(RequestError, match=cause):
            builder(folder).build(raw(AUDIO * 2, audio={"input_features": features} | given))


def test_over_http(served):
    part = {"type": "input_audio", "input_audio": {"data": coded(FILE), "format": "wav"}}
    reply = served.post(messages=about(part), logprobs=True).json()
    assert reply["media"][0].items() >= {"type": "audio", "tokens": 75, "duration": 3}.items()
    assert served.plan(messages=about(part)).json()["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    response = served.sdk.responses.create(model="tiny", input=about(part), max_output_tokens=16)
    assert response.usage.input_tokens == reply["usage"]["prompt_tokens"]
    local = {"type": "audio_url", "audio_url": {"url": __file__}}
    assert "allowed_local_media_path" in refusal(served.post(messages=about(local)))["message"]

    def generate(**body):
        reply = httpx.post(f"{served.url}/generate", json=body | {"sampling_params": {"max_new_tokens": 1}}, timeout=60)
        return reply.json()["media"][0]["duration"]

    bare_mp3 = recording(SAMPLES, format="mp3", codec="libmp3lame", muxer={"id3v2_version": "0"})
    assert generate(text=AUDIO, audio_data=coded(bare_mp3)) == 3
    assert generate(text=VIDEO, video_data=coded(talkie({0: SAMPLES})), use_audio_in_video=True) == 3


def test_embeddings_over_http_need_their_setting(served, folder):
    np.save(file := io.BytesIO(), np.ones((7, served.engine.layout.decoder.width), np.float32))
    part = {"type": "audio_embeds", "audio_embeds": coded(file.getvalue())}
    assert served.post(messages=about(part)).json()["media"][0]["tokens"] == 7
    with serving(folder) as guarded:
        for hidden in (part, {"type": "audio_url", "audio_url": {"url": {"input_features": [[0.0]]}}}):
            assert "enable_mm_embeds" in refusal(guarded.post(messages=about(hidden)))["message"]


def test_the_command_line_tells_a_recording_by_its_content(folder, tiny_smolvlm, tmp_path, capsys):
    (path := tmp_path / "speech.png").write_bytes(FILE)
    assert run(["plan", "What?", str(path), "--model", str(folder)]) == 0
    assert "audio, 3.00 s of sound, 2 units, 75 tokens" in capsys.readouterr().out
    assert run(["plan", "What?", str(path), "--model", str(folder), "--json"]) == 0
    tokens = json.loads(capsys.readouterr().out)["prompt_tokens"]
    assert run(["ask", "What?", str(path), "--model", str(folder), "--max-tokens", "1", "--threads", "1"]) == 0
    assert f"Prompt: {tokens} tokens" in capsys.readouterr().err
    assert run(["plan", "What?", str(path), "--model", str(tiny_smolvlm)]) == 1
    assert "takes no audio" in capsys.readouterr().err
