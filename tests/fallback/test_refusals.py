"""What the fallback cannot do right, it refuses with the cause."""

import json

import pytest

from mirada import LLM, RequestError
from mirada.core.errors import CheckpointError, SettingError
from mirada.core.utils import extras
from tests.fallback.support import GREEDY, asking, inputs_of, load, picture
from tests.tiny import edit_json, edit_weights


@pytest.mark.parametrize("model_impl", ["native", "vllm"])
def test_native_only(built, model_impl):
    with pytest.raises(CheckpointError, match=f"unsupported architecture .*model_impl={model_impl} rules out"):
        LLM(built("llava"), model_impl=model_impl)


def test_without_the_extra_the_error_says_how_to_install_it(built, monkeypatch):
    monkeypatch.setitem(extras._MODULES, "transformers", ("a_package_that_is_absent",))
    with pytest.raises(CheckpointError, match=r"unsupported architecture .* the transformers extra: pip install "):
        LLM(built("llava"))
    with pytest.raises(SettingError, match="model_impl=transformers needs the transformers extra: pip install "):
        load(built("llava"))


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("llava", "tensor_parallel_size", 2),
        ("llava", "data_parallel_size", 2),
        ("llava", "enable_lora", True),
        ("llava", "video_pruning_rate", 0.5),
        ("llava", "load_format", "dummy"),
        ("lfm2_vl", "speculative_config", {"method": "ngram"}),
    ],
)
def test_a_setting_that_the_path_cannot_honour(built, model_type, name, value):
    with pytest.raises(SettingError, match=f"^{name}.* needs .*transformers"):
        load(built(model_type), **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_media_tokens": 2}, "max_media_tokens is 2 .* cannot shrink"),
        ({"size": {"shortest_edge": 100_000}}, "may only lower size"),
        ({"size": {"longest_edge": 8}}, "may only lower size, .* with the keys shortest_edge"),
        ({"size": {"shortest_edge": "100000"}}, "may only lower size"),
        ({"do_resize": False}, "may not set do_resize"),
        ({"crop_size": {"height": 100_000, "width": 100_000}}, "may not set crop_size"),
        ({"return_tensors": "np"}, "unknown processor option 'return_tensors'"),
    ],
)
def test_options_of_a_request(loaded, options, message):
    with pytest.raises(RequestError, match=message):
        loaded("llava").chat(asking(picture(0)), GREEDY, mm_processor_kwargs=options, use_tqdm=False)


def test_a_request_may_switch_an_option_and_lower_a_size(loaded):
    options = {"do_normalize": False, "do_resize": True, "size": {"shortest_edge": 8}}
    usual, other = (
        loaded("llava").chat(asking(picture(0)), GREEDY, mm_processor_kwargs=given, use_tqdm=False)[0]
        for given in (None, options)
    )
    assert usual.outputs[0].cumulative_logprob != other.outputs[0].cumulative_logprob


def test_a_thin_strip_is_not_scaled_up(loaded):
    with pytest.raises(RequestError, match="is 3000x1, and this model takes none that is over 200 times"):
        loaded("llava").chat(asking(picture(0, 1, 3000)), GREEDY, use_tqdm=False)


@pytest.mark.parametrize("model_type", ["llava", "ovis2"])
@pytest.mark.parametrize(("side", "form"), [(200, "once it is decoded"), (4, "as the processor's tensors")])
def test_the_media_of_a_prompt_is_bounded(loaded, monkeypatch, model_type, side, form):
    monkeypatch.setattr("mirada.fallback.builder.MOST_PROMPT_BYTES", 200_000)
    with pytest.raises(RequestError, match=f"{form}, is more than"):
        loaded(model_type).plan(asking(*[picture(0, side, side)] * 300))


@pytest.mark.long
def test_padding_to_the_largest_picture_counts_towards_the_bound(built, monkeypatch):
    large = picture(0, 500, 500)
    small = picture(1, 8, 8)
    chat = asking(large, *[small] * 9)
    padded = inputs_of(built("mistral3"), chat)["pixel_values"].nbytes
    assert inputs_of(built("mistral3"), asking(small))["pixel_values"].nbytes < padded / 20
    monkeypatch.setattr("mirada.fallback.builder.MOST_PROMPT_BYTES", padded - 1)
    monkeypatch.setattr("mirada.fallback.layout.UnprocessedPlan.decoded_bytes", 0)
    with load(built("mistral3")) as llm, pytest.raises(RequestError, match="as the processor's tensors"):
        llm.plan(chat)


def test_logits_for_a_whole_prompt_must_fit_the_memory(loaded, monkeypatch):
    monkeypatch.setattr("mirada.fallback.runner.free_memory", lambda: 10_000)
    with pytest.raises(RequestError, match="the free memory allows prompt_logprobs for"):
        loaded("lfm2_vl").chat(asking(), GREEDY.clone(prompt_logprobs=0), use_tqdm=False)


@pytest.mark.parametrize(("placeholders", "pictures"), [(0, 1), (1, 0), (2, 1), (1, 2)])
def test_placeholders_that_do_not_match_the_media(loaded, placeholders, pictures):
    llm = loaded("llava")
    text = llm.engine.layout.placeholders["image"] * placeholders + "What is it?"
    media = {"image": [picture(0)["image"]] * pictures} if pictures else {}
    with pytest.raises(RequestError, match=f"{placeholders}.* {pictures} image"):
        llm.generate({"prompt": text, "multi_modal_data": media}, GREEDY, use_tqdm=False)


def test_a_checkpoint_s_own_code_never_runs(changed):
    folder = changed("llava", attn_implementation="somebody/their-kernel")
    trap = f"open({str(folder / 'ran')!r}, 'w')"
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(trap)
    classes = ["AutoConfig", "AutoModel", "AutoModelForImageTextToText", "AutoProcessor", "AutoImageProcessor"]
    auto_map = dict.fromkeys(classes, "own.Own") | {"AutoTokenizer": ["own.Own", None]}
    for name in ("config.json", "processor_config.json", "tokenizer_config.json"):
        edit_json(folder / name, lambda config: config.update(auto_map=auto_map))
    with load(folder, trust_remote_code=True) as llm:
        llm.chat(asking(picture(0)), GREEDY, use_tqdm=False)
    edit_json(folder / "config.json", lambda config: config.update(architectures=["Own"], model_type="own"))
    with pytest.raises(CheckpointError, match="own code is never run"):
        LLM(folder)
    assert not (folder / "ran").exists()


def test_weights_that_do_not_fit_the_config(built, changed):
    sizes = json.loads((built("llava") / "config.json").read_text())["text_config"]
    folder = changed("llava")
    for change, message in [
        ({"num_hidden_layers": sizes["num_hidden_layers"] - 1}, "has tensor .*layers.* no use for it"),
        ({"intermediate_size": 8}, r"down_proj.weight is \[.*\], but its config calls for \[\d+, 8\]"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load(folder, hf_overrides={"text_config": change})
    edit_weights(folder, lambda weights: weights.pop(next(name for name in weights if "projector" in name)))
    with pytest.raises(CheckpointError, match=r"lacks tensor .*projector"):
        load(folder)
    (folder / "model.safetensors").write_bytes((built("llava") / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="cannot be loaded"):
        load(folder)


def test_a_processor_cannot_fetch_a_url_from_the_text(built, monkeypatch):
    """This one takes a prompt that is a URL for a picture."""
    asked = []
    monkeypatch.setattr("transformers.image_processing_backends.load_image_as_tensor", asked.append, raising=False)
    monkeypatch.setattr("transformers.image_processing_base.load_image", asked.append)
    prompt = {"prompt": "http://127.0.0.1/a.png", "multi_modal_data": {"image": picture(0)["image"]}}
    with load(built("idefics")) as llm, pytest.raises(RequestError, match="for the address of a file"):
        llm.generate(prompt, GREEDY, use_tqdm=False)
    assert not asked


def test_a_model_that_would_pass_over_a_second_picture(built):
    prompt = {"prompt": "a", "multi_modal_data": {"image": [picture(0)["image"], picture(1)["image"]]}}
    with load(built("blip-2")) as llm, pytest.raises(RequestError, match="the model allows 1"):
        llm.generate(prompt, GREEDY, use_tqdm=False)
