"""Each path gives transformers' answers, also where a short proof would not show a difference."""

import base64
import io
import logging
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from mirada import RequestError
from tests.fallback.support import (
    GREEDY,
    asking,
    assert_as_transformers,
    check_chats,
    inputs_of,
    load,
    picture,
    plain,
)
from tests.tiny import edit_weights

CHATS = [asking(picture(0)), asking(picture(1, 100, 50), picture(0), text="And these?"), asking()]
LONG_CHAT = asking(picture(2), text="Tell me more. " * 30)


@pytest.mark.parametrize(
    ("model_type", "is_native", "is_cached"),
    [("llava", True, True), ("lfm2_vl", False, True), ("cosmos3_omni", False, True), ("ovis2", False, False)],
)
def test_a_batch_is_answered_as_by_transformers(built, loaded, model_type, is_native, is_cached):
    llm = loaded(model_type)
    assert llm.engine.layout.findings.is_native == is_native
    check_chats(llm, built(model_type), CHATS)
    # The first picture is known by now, although it stands in other company and before another question.
    [output] = check_chats(llm, built(model_type), [asking(picture(3), picture(0), text="Which is first?")])
    assert [item["units_encoded"] for item in output.media] == [int(is_cached), 0]


@pytest.mark.parametrize("model_type", ["llava", "lfm2_vl"])
def test_the_prompt_is_scored(built, loaded, model_type):
    [output] = loaded(model_type).chat(CHATS[0], GREEDY.clone(prompt_logprobs=0), use_tqdm=False)
    inputs = inputs_of(built(model_type), CHATS[0])
    logprobs = plain(built(model_type))[1](**inputs).logits[0, :-1].log_softmax(dim=1)
    theirs = logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
    ours = [
        entry[token].logprob
        for entry, token in zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    ]
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=1e-3, rtol=0)


def test_pre_empted_sequences_go_on_where_they_were(built):
    folder = built("cosmos3_omni")
    chats = [asking(picture(seed, 60, 60 + 30 * seed)) for seed in range(2)]
    # Both prompts fit, but not with their answers.
    blocks = sum(math.ceil(inputs_of(folder, chat)["input_ids"].shape[1] / 16) for chat in chats)
    text = plain(folder)[1].config.text_config
    token_bytes = 2 * 4 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim
    with load(folder, kv_cache_memory_bytes=(blocks + 1) * 16 * token_bytes) as llm:
        check_chats(llm, folder, chats, GREEDY.clone(max_tokens=24))
        assert llm.engine.loop.scheduler.preemptions


def test_frames_have_their_true_times(built, loaded):
    folder = built("cosmos3_omni")
    frames = np.random.default_rng(0).integers(0, 256, (4, 40, 60, 3), np.uint8)
    metadata = {"fps": 10.0, "frames_indices": [0, 3, 50, 77], "total_num_frames": 80, "duration": 8.0}
    chat = asking({"type": "video", "video": (frames, metadata | {"do_sample_frames": False})})
    [output] = loaded("cosmos3_omni").chat(chat, GREEDY, use_tqdm=False)
    inputs = plain(folder)[0](
        text=output.prompt,
        videos=[frames],
        video_metadata=[VideoMetadata(**metadata)],
        do_sample_frames=False,
        return_tensors="pt",
    )
    assert "6.3 seconds" in plain(folder)[0].decode(output.prompt_token_ids)
    assert_as_transformers(output, folder, inputs)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen2_5_omni_thinker"])
def test_frames_from_a_late_part_of_a_video_keep_their_spacing(built, model_type):
    """The first processor takes the spacing from the metadata, and the second from its keyword `fps`."""
    folder = built(model_type)
    frames = np.random.default_rng(0).integers(0, 256, (40, 56, 56, 3), np.uint8)
    chat = asking({"type": "video", "video": (frames, {"fps": 0.5, "do_sample_frames": False})})
    with load(folder) as llm:
        [output] = llm.chat(chat, GREEDY, mm_processor_kwargs={"start": 72}, use_tqdm=False)
    metadata = VideoMetadata(total_num_frames=4, fps=0.5, frames_indices=[0, 1, 2, 3])
    timing = {"video_metadata": [metadata], "fps": 0.5, "do_sample_frames": False}
    inputs = plain(folder)[0](text=output.prompt, videos=[frames[36:]], return_tensors="pt", **timing)
    assert_as_transformers(output, folder, inputs)


def test_pictures_that_are_encoded_together_each_report_their_own_tokens(loaded):
    pictures = [picture(0, 40, 40), picture(1, 60, 400)]
    *alone, together = loaded("ovis2").plan([*map(asking, pictures), asking(*pictures)])
    assert together["media"] == [plan["media"][0] for plan in alone]


def test_sound_is_heard_whole_or_refused(built, loaded):
    llm = loaded("qwen2_audio")
    sounds = [np.random.default_rng(0).uniform(-0.4, 0.4, length).astype(np.float32) for length in (40_000, 9_001)]
    chat = asking(*({"type": "audio", "audio": (sound, 16_000)} for sound in sounds))
    [output] = llm.chat(chat, GREEDY, use_tqdm=False)
    processor = plain(built("qwen2_audio"))[0]
    inputs = processor(text=output.prompt, audio=sounds, sampling_rate=16_000, return_tensors="pt")
    assert_as_transformers(output, built("qwen2_audio"), inputs)
    with pytest.raises(RequestError, match=r"would cut off the end of 32\.5 s of audio"):
        llm.chat(asking({"type": "audio", "audio": (np.tile(sounds[0], 13), 16_000)}), GREEDY, use_tqdm=False)


@pytest.mark.parametrize(
    ("text_config", "is_native"),
    [
        ({"model_type": "mistral", "sliding_window": 150}, True),
        ({"max_position_embeddings": 1024, "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}, False),
    ],
    ids=["window", "rotary"],
)
def test_what_begins_beyond_the_proof_still_counts(built, changed, text_config, is_native):
    if rope := text_config.get("rope_parameters"):
        pairs = transformers.AutoConfig.from_pretrained(built("llava")).text_config.head_dim // 2
        rope.update(short_factor=[1.0] * pairs, long_factor=[4.0] * pairs, original_max_position_embeddings=150)
    folder = changed("llava", **text_config)
    with load(folder) as llm:
        assert llm.engine.layout.findings.is_native == is_native
        long, short = check_chats(llm, folder, [LONG_CHAT, CHATS[0]])
    assert len(short.prompt_token_ids) < 100 < 300 < len(long.prompt_token_ids)


def test_a_wrapper_that_changes_the_logits_keeps_its_language_model(built, monkeypatch, caplog):
    forward = transformers.LlavaForConditionalGeneration.forward

    def sharpened(self, *args, **keywords):
        outputs = forward(self, *args, **keywords)
        outputs.logits = outputs.logits * 1.01
        return outputs

    sharpened.__wrapped__ = forward
    monkeypatch.setattr(transformers.LlavaForConditionalGeneration, "forward", sharpened)
    with caplog.at_level(logging.INFO, "mirada"), load(built("llava")) as llm:
        check_chats(llm, built("llava"), CHATS[:1])
    [line] = [message for message in caplog.messages if message.startswith("Fallback")]
    assert line.endswith("encoders and language model, since the logits differ from transformers'")


@pytest.mark.parametrize("model_type", ["llava", "lfm2_vl"])
def test_16_bit_weights_are_read_exactly_and_their_file_is_let_go(changed, model_type):
    folder = changed(model_type)
    edit_weights(folder, lambda weights: weights.update({name: one.bfloat16() for name, one in weights.items()}))
    with load(folder) as llm:
        maps = Path("/proc/self/maps")
        assert not maps.exists() or str(folder) not in maps.read_text()
        check_chats(llm, folder, CHATS[:1])


@pytest.mark.long
def test_without_native_kernels(built, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    for model_type in ("llava", "lfm2_vl"):
        with load(built(model_type), threads=None) as llm:
            check_chats(llm, built(model_type), CHATS[:1])


@pytest.mark.parametrize("model_type", ["llava", "lfm2_vl"])
def test_typed_markup_stays_text(loaded, model_type):
    llm = loaded(model_type)
    typed = f"{llm.engine.layout.placeholders['image']} and <|im_end|>"
    usual, output = llm.chat([asking(picture(0), text="a"), asking(picture(0), text=typed)], GREEDY, use_tqdm=False)
    # In these tokenizers, a token of ordinary text is a byte.
    assert len(output.prompt_token_ids) - len(usual.prompt_token_ids) == len(typed) - 1
    assert typed in llm.engine.tokenizer.decode(output.prompt_token_ids)


def test_a_model_that_takes_only_text(tiny_llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.save_pretrained(tmp_path)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 256, "initializer_range": 0.3}
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path)
    with load(tmp_path, model_impl="auto") as llm:
        check_chats(llm, tmp_path, [[{"role": "user", "content": "Hello"}]])


def test_the_encoder_s_output_is_found_on_disk(built, tmp_path):
    for encoded in (1, 0):
        with load(built("llava"), cache_dir=tmp_path) as llm:
            [output] = check_chats(llm, built("llava"), CHATS[:1])
        assert output.media[0]["units_encoded"] == encoded


def test_prompts_that_wait_let_their_tensors_go(built, loaded, monkeypatch):
    monkeypatch.setattr("mirada.tasks.feed.HELD_MEDIA_BYTES", 1)
    check_chats(loaded("lfm2_vl"), built("lfm2_vl"), [asking(picture(seed)) for seed in (7, 8)])


@pytest.mark.long
def test_a_processor_that_takes_only_conversations(built):
    pytest.importorskip("mistral_common", reason="it comes with the transformers extra")
    soundfile = pytest.importorskip("soundfile")
    folder = built("voxtral")
    sound = np.random.default_rng(0).uniform(-0.4, 0.4, 500_000).astype(np.float32)
    file = io.BytesIO()
    soundfile.write(file, sound, 16_000, format="WAV", subtype="FLOAT")
    text = "What is [AUDIO]?"
    theirs = asking({"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}, text=text)
    with load(folder) as llm:
        [output] = llm.chat(asking({"type": "audio", "audio": (sound, 16_000)}, text=text), GREEDY, use_tqdm=False)
    assert_as_transformers(output, folder, plain(folder)[0].apply_chat_template(theirs))


@pytest.mark.long
def test_pictures_that_see_their_padding_are_encoded_together(built):
    with load(built("emu3")) as llm:
        check_chats(llm, built("emu3"), [asking(picture(0, 99, 205), picture(1, 250, 61))])
