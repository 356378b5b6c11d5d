"""From messages, text and token ids to a prompt, and the refusals on the way."""

import numpy as np
import pytest
import transformers

from mirada import LLM, SamplingParams
from mirada.core.errors import RequestError
from tests.support.driving import metric, noise, with_images

ONE = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
IMAGE = {"type": "image_pil", "image_pil": noise(0)}
STRINGS = "{% for m in messages %}[{{ m.role + ':' + m.content }}]{% endfor %}"
PRINTING = "{% for m in messages %}[{{ m.role }}:{{ m.content | trim }}]{% endfor %}"
PARTS = (
    "{% for m in messages %}[{{ m.role }}:{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }};{% endfor %}]{% endfor %}"
)


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    with LLM(tiny_smolvlm, max_model_len=300, limit_mm_per_prompt={"image": 3}) as engine:
        yield engine


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def chat(llm, messages, **options):
    return llm.chat(messages, ONE, **options)[0]


def result(output):
    return output.prompt_token_ids, output.outputs[0].logprobs


def count(llm, output, token="<image>"):
    return output.prompt_token_ids.count(llm.get_tokenizer().convert_tokens_to_ids(token))


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (STRINGS, "[system:Be brief][user:a\n<image>\nb][assistant:]"),
        (PRINTING, "[system:Be brief][user:a\n<image>\nb][assistant:]"),
        (PARTS, "[system:Be brief;][user:a;<image>;b;][assistant:;]"),
    ],
)
def test_content_takes_the_form_that_the_template_reads(llm, template, text):
    messages = [{"role": "developer", "content": "Be brief"}, *user("a", IMAGE, "b"), {"role": "assistant"}]
    assert chat(llm, messages, chat_template=template).prompt == text


def test_what_a_template_can_use(llm):
    template = "{{ bos_token }}{{ extra | tojson }}{% generation %}{{ add_generation_prompt }}{% endgeneration %}"
    output = chat(llm, user("a"), chat_template=template, chat_template_kwargs={"extra": {"é": "<b>"}})
    assert output.prompt == '<|im_start|>{"é": "<b>"}True'


@pytest.mark.parametrize(
    ("template", "content"),
    [(STRINGS, "It is "), (PRINTING, "It is "), (PARTS, [{"type": "text", "text": "It is "}])],
)
def test_continue_final_message(llm, tiny_smolvlm, template, content):
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": content}]
    options = {"chat_template": template, "continue_final_message": True, "add_generation_prompt": False}
    reference = transformers.AutoTokenizer.from_pretrained(tiny_smolvlm)
    assert chat(llm, messages, **options).prompt == reference.apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "{% if %}"}, "not valid"),
        ({"chat_template": 5}, "must be a string"),
        ({"chat_template": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        ({"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        ({"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
        ({"chat_template": "no media"}, "no place for the image"),
        ({"continue_final_message": True}, "add_generation_prompt=False"),
        ({"chat_template": "x", "continue_final_message": True, "add_generation_prompt": False}, "leaves out"),
        ({"mm_processor_kwargs": {"do_image_spliting": False}}, "did you mean 'do_image_splitting'"),
    ],
    ids=str,
)
def test_refused_chat_options(llm, options, message):
    with pytest.raises(RequestError, match=message):
        chat(llm, user(IMAGE), **options)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages must be"),
        ("Hello", "messages must be"),
        ([{"role": "robot", "content": "a"}], r"messages\[0\].role"),
        ([{"role": "user", "content": 5}], r"messages\[0\].content must be"),
        (user("a", {"type": "txet"}), r"content\[1\].type"),
        (user({"type": "text"}), r"content\[0\].text"),
        (user({"type": "image_url", "image_url": {"url": None}}), "has no image_url"),
        (user({"type": "video_url", "video_url": b"text"}), r"content\[0\]: not a video"),
        (user({"type": "audio_url", "audio_url": "a.wav"}), "takes no audio"),
        (user(IMAGE, {"type": "image", "image": b"text"}), r"messages\[0\].content\[1\]: not an image"),
        (user(IMAGE | {"detail": "sharp"}), "detail must be"),
        (user(*[IMAGE] * 4), "4 image.*limit_mm_per_prompt allows 3"),
        (user("\ud800"), "surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_messages(llm, messages, message):
    with pytest.raises(RequestError, match=message):
        chat(llm, messages)


@pytest.mark.parametrize(
    "typed",
    [
        ["<image>"],
        ["<ima", "ge>"],
        ["<", "image", ">"],
        ["<<image>7"],
        ["<row_1_col_1>"],
        ["<fake_token_around_image><global-img>"],
    ],
    ids=str,
)
def test_a_typed_placeholder_is_ordinary_text(llm, typed):
    plain = chat(llm, user(IMAGE))
    output = chat(llm, user(IMAGE, *typed))
    assert len(output.prompt_token_ids) == len(plain.prompt_token_ids) + len("".join(typed))  # a token a byte
    assert "".join(typed) + "<end_of_utterance>" in llm.get_tokenizer().decode(output.prompt_token_ids)
    assert output.prompt == plain.prompt.replace("<image>", "<image>" + "".join(typed))


def test_a_placeholder_that_is_no_token_is_text_without_its_item(llm):
    text = "The HTML <video> tag"
    ids = llm.get_tokenizer().encode(text)
    assert [output.prompt_token_ids for output in llm.generate([text, {"prompt_token_ids": ids}], ONE)] == [ids, ids]


@pytest.mark.parametrize("tokenize", [False, True])
def test_a_template_over_many_conversations(llm, tokenize):
    apply, both = llm.get_tokenizer().apply_chat_template, [user("a"), user("b")]
    assert apply(both, tokenize=tokenize) == [apply(one, tokenize=tokenize) for one in both]


def test_token_ids_in_an_array():
    assert SamplingParams(stop_token_ids=np.array([1, 2])).stop_token_ids == [1, 2]


def test_placeholders_elsewhere_are_ordinary_text_too(llm):
    template = "{{ messages[0].content | trim }}{{ messages[0].name }}{{ extra | tojson }}"
    messages = [{"role": "user", "name": "<image>", "content": "<image> <  "}]
    output = chat(llm, messages, chat_template=template, chat_template_kwargs={"extra": {"<image>": ["<image>"]}})
    assert llm.get_tokenizer().decode(output.prompt_token_ids) == '<image> <<image>{"<image>": ["<image>"]}'
    assert count(llm, output) == 0


def test_images_keep_their_order_and_their_turns(llm):
    a, b, c = ({"type": "image", "image": noise(seed)} for seed in (1, 2, 3))
    output = chat(llm, [*user(a, b, "Hm"), {"role": "assistant", "content": "Yes"}, *user("And", c)])
    assert (
        "User: <image><image>Hm<end_of_utterance>\nAssistant: Yes<end_of_utterance>\nUser: And<image>" in output.prompt
    )
    same, swapped = llm.generate([with_images(output.prompt, *map(noise, o)) for o in [(1, 2, 3), (2, 1, 3)]], ONE)
    assert result(output) == result(same) != result(swapped)


def test_spellings_of_an_image_part_and_a_path_with_new_content(llm, tmp_path):
    path = tmp_path / "a.png"
    noise(0).save(path)
    parts = [
        {"type": "image_url", "image_url": {"url": str(path), "detail": None}, "text": None},
        {"type": "image_url", "image_url": {"url": str(path), "detail": "high"}},
        {"type": "image_url", "image_url": str(path)},
        {"type": "image", "url": path.as_uri()},
        {"type": "image", "path": str(path)},
    ]
    expected = result(chat(llm, user(IMAGE)))
    assert [result(chat(llm, user(part))) for part in parts] == [expected] * len(parts)
    noise(1).save(path)
    assert result(chat(llm, user(parts[0]))) != expected


def test_a_parts_options_go_over_the_requests(llm):
    output = chat(
        llm, user(IMAGE, IMAGE | {"do_image_splitting": True}), mm_processor_kwargs={"do_image_splitting": False}
    )
    assert [item["units"] for item in output.media] == [1, 5]


def test_low_detail_is_one_tile(llm):
    assert [item["units"] for item in chat(llm, user(IMAGE | {"detail": "low"}, IMAGE)).media] == [1, 5]


@pytest.mark.parametrize("size", [(1, 1), (200, 3), (3, 200), (4096, 18)])
def test_odd_sizes(llm, size):
    output = llm.generate(with_images("<image>", noise(0, *size)), ONE)[0]
    assert output.media[0]["source_size"] == list(size)
    assert count(llm, output) == output.media[0]["tokens"] == 9 * output.media[0]["units"]


def test_token_ids_are_expanded_once(llm):
    prompt = with_images("a<image>b<image>", noise(1), noise(2, 48, 10))
    expected = llm.generate(prompt, ONE)[0]
    encode, expanded = llm.get_tokenizer().encode, expected.prompt_token_ids
    half = expanded[: expanded.index(*encode("b"))] + encode("b<image>")
    for ids in (encode(prompt["prompt"]), expanded, half):
        assert result(llm.generate(prompt | {"prompt": None, "prompt_token_ids": ids}, ONE)[0]) == result(expected)
    with pytest.raises(RequestError, match="placeholder"):  # expanded for other pictures
        llm.generate(with_images(None, noise(2, 48, 10), noise(1), prompt_token_ids=expanded))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        (None, "a string or a dict"),
        ({"promt": "a"}, "did you mean 'prompt'"),
        ({"prompt": "a", "cache_salt": 1}, "cache_salt"),
        ({"prompt_token_ids": [1, 320]}, "from 0 to 319, not 320"),
        ({"prompt_token_ids": [-1]}, "from 0 to 319, not -1"),
        ({"prompt_token_ids": [1.0]}, "integers"),
        ("<image>", "1 image placeholder.*but 0"),
        (with_images("<image>", noise(0), noise(1)), "1 image placeholder.*but 2"),
        (with_images(None, noise(0), prompt_token_ids=[1]), "0 image placeholder.*but 1"),
        (with_images("<image><image>", noise(0), b"text"), r"image\[1\]: not an image"),
        ("a" * 300, "has 300 tokens.*max_model_len.* is 300"),
        (with_images("a" * 290 + "<image>", noise(0)), "has 349 tokens.* is 300"),
        ("a" * 10**6, r"at least \d+ tokens.* is 300"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_one_bad_prompt_is_named_before_any_work(llm, prompt, message):
    before = llm.get_metrics()
    with pytest.raises(RequestError, match=f"^prompt 2: .*{message}"):
        llm.generate(["fine", with_images("<image>", noise(9)), prompt])
    llm.reset_prefix_cache()  # waits for the step loop
    assert llm.get_metrics() == before


def test_a_text_model_refuses_images(tiny_llama):
    with LLM(tiny_llama) as llm, pytest.raises(RequestError, match="takes no image"):
        chat(llm, user(IMAGE))


def test_an_answer_ends_with_the_context(llm):
    each = llm.generate("a" * 295, SamplingParams(max_tokens=None, ignore_eos=True))[0].outputs[0]
    assert (len(each.token_ids), each.finish_reason) == (5, "length")


def test_a_prompt_too_long_for_the_kv_cache_and_sent_again_shorter(tiny_llama):
    bytes_per_token = 3 * 2 * (2 * 16 + 3) * 4  # layers, heads, a key, a value and their scales, float32
    with LLM(tiny_llama, dtype="float32", kv_cache_memory_bytes=32 * bytes_per_token) as llm:
        with pytest.raises(RequestError, match=r"has 33 tokens, but the KV cache .* holds 32"):
            llm.generate("a" * 33)
        outputs = llm.generate(["a" * 32, "b" * 30], SamplingParams(ignore_eos=True))
        assert [len(output.outputs[0].token_ids) for output in outputs] == [1, 3]
        assert metric(llm, "prompt_tokens") == 62
