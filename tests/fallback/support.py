"""Tiny checkpoints for the fallback, and plain transformers as the reference."""

import functools

import numpy as np
import torch
import transformers
from PIL import Image

from mirada import LLM, SamplingParams

SETTINGS = {"model_impl": "transformers", "device": "cpu", "dtype": "float32", "threads": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=4, ignore_eos=True)


def load(folder, **settings):
    return LLM(folder, **SETTINGS | settings)


def picture(seed, height=60, width=90):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return {"type": "image", "image": Image.fromarray(noise)}


def asking(*parts, text="What is it?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@functools.lru_cache(2)
def plain(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, dtype=torch.float32)
    return transformers.AutoProcessor.from_pretrained(folder), model


def inputs_of(folder, messages):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return plain(folder)[0].apply_chat_template(messages, **options)


def assert_as_transformers(output, folder, inputs):
    """`generate` is made to follow Mirada's answer, so that a tie cannot part the two."""
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    answer = output.outputs[0]
    length = len(output.prompt_token_ids)
    generated = plain(folder)[1].generate(
        **inputs,
        max_new_tokens=len(answer.token_ids),
        prefix_allowed_tokens_fn=lambda _, ids: [answer.token_ids[len(ids) - length]],
        eos_token_id=None,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    for logits, ours in zip(generated.logits, answer.logprobs, strict=True):
        theirs = logits[0].log_softmax(dim=0)[list(ours)]
        torch.testing.assert_close(torch.tensor([one.logprob for one in ours.values()]), theirs, atol=1e-3, rtol=0)


def check_chats(llm, folder, chats, params=GREEDY):
    outputs = llm.chat(chats, params, use_tqdm=False)
    for output, chat in zip(outputs, chats, strict=True):
        assert_as_transformers(output, folder, inputs_of(folder, chat))
    return outputs
