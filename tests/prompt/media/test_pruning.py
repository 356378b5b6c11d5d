"""`video_pruning_rate`: the tokens that change least go, and the others stay where they were."""

import numpy as np
import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.core.errors import SettingError
from tests.support.driving import noise, scores
from tests.support.prompting import VIDEO, builder, processor, reference_video, tiny_folder, with_video

PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=5, allowed_token_ids=list(range(256)))


def moving_square(step):
    """Four frame pairs of 3 x 2 tokens. In pair n, only token n differs from the pair before."""
    pairs = [np.array(noise(0, 3 * step, 2 * step))]
    for token in (1, 2, 3):
        row, column = divmod(token, 3)
        pairs.append(pairs[-1].copy())
        pairs[-1][row * step : (row + 1) * step, column * step : (column + 1) * step] = 40 * token
    return np.repeat(np.stack(pairs), 2, axis=0)


@pytest.mark.parametrize(("name", "step"), [("qwen2_5_vl", 28), ("qwen3_vl", 32)])
def test_it_equals_the_reference_with_those_tokens_hidden(name, step, tmp_path_factory):
    folder, pixels = tiny_folder(name, tmp_path_factory), moving_square(step)
    prompt = with_video((pixels, {"fps": 2}), f"Look: {VIDEO} Well?")
    with LLM(folder, dtype="float32", video_pruning_rate=15 / 24, max_num_batched_tokens=7) as llm:
        plan, [output] = llm.plan(prompt), llm.generate(prompt, PARAMS)
    assert plan["prompt_tokens"] == len(output.prompt_token_ids)
    assert plan["media"][0]["tokens"] == 9 and "drops 15" in plan["media"][0]["warnings"][0]

    options = reference_video(pixels, 2, do_sample_frames=False)
    inputs = dict(processor(folder)(text=[prompt["prompt"]], return_tensors="pt", **options))
    del inputs["video_metadata"]
    answer = torch.tensor([output.outputs[0].token_ids])
    ids = torch.cat([inputs["input_ids"], answer], dim=1)
    kinds = torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(answer)], dim=1)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    times = {key: value for key, value in inputs.items() if key in ("video_grid_thw", "second_per_grid_ts")}
    positions, _ = model.model.get_rope_index(ids, kinds, **times)
    visible, places = torch.ones_like(ids), kinds[0].nonzero()[:, 0]
    visible[0, places[6:]] = 0
    visible[0, places[[6 + 1, 12 + 2, 18 + 3]]] = 1
    assert ids[visible == 1].tolist() == output.prompt_token_ids + output.outputs[0].token_ids
    changes = {"input_ids": ids, "mm_token_type_ids": kinds, "attention_mask": visible, "position_ids": positions}
    expected = model(**inputs | changes).logits[0, -5:-1].log_softmax(dim=1)
    for entry, row in zip(scores(output), expected, strict=True):
        assert list(entry.values()) == pytest.approx(row[list(entry)].tolist(), abs=1e-3)


def test_a_still_scene_keeps_its_first_frame_and_images_are_left_alone(tiny_smolvlm):
    still = (np.stack([np.array(noise(0))] * 6), {"fps": 1})
    prompt = {"prompt": "<image> and <video>", "multi_modal_data": {"image": noise(1), "video": still}}
    whole = builder(tiny_smolvlm).build(prompt)
    with LLM(tiny_smolvlm, video_pruning_rate=0.99) as llm:
        [first], [again] = llm.generate(prompt, PARAMS), llm.generate(prompt, PARAMS)
    assert [item["tokens"] for item in first.media] == [45, 9]
    assert len(first.prompt_token_ids) == len(whole.token_ids) - 45
    assert again.num_cached_tokens and scores(again) == scores(first)


@pytest.mark.parametrize("rate", [-0.1, 1, "half"])
def test_a_bad_rate(tiny_smolvlm, rate):
    with pytest.raises(SettingError, match="video_pruning_rate must be"):
        LLM(tiny_smolvlm, video_pruning_rate=rate)
