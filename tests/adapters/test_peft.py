"""Adapters that PEFT itself makes and saves, against transformers with the adapter that PEFT has loaded and merged.

PEFT is no dependency. Put it and accelerate on PYTHONPATH to run these.
"""

import pytest
import torch

from mirada import LLM, LoRARequest, RequestError, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.verify.answer import answer
from mirada.verify.cases import cases_for
from mirada.verify.comparison import compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference
from tests import tiny
from tests.adapters.by_hand import using

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]

PARAMS = SamplingParams(seed=0, max_tokens=6, ignore_eos=True)
EVERYWHERE = {"target_modules": "all-linear"}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


@pytest.fixture
def peft():
    return pytest.importorskip("peft", reason="PEFT is not on PYTHONPATH")


def trained(peft, base, folder, config, size=0.3, **saving):
    """Every parameter that training would move is moved at random."""
    torch.manual_seed(0)
    model = peft.get_peft_model(Reference(Checkpoint(str(base)))._model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                spread = parameter.std() if parameter.numel() > 1 and parameter.std() > 0 else 0.3
                parameter.add_(torch.randn_like(parameter) * size * spread)
    model.save_pretrained(folder, **saving)
    return LoRARequest("trained", 1, folder)


def assert_as_transformers(peft, base, request, case, merge=True, tolerance=1e-3):
    checkpoint = Checkpoint(str(base))
    processor = Processor(checkpoint)
    with LLM(base, enable_lora=True, dtype="float32", device="cpu") as llm:
        adapted = answer(using(llm, request), case, PARAMS, processor.as_images)
        plain = answer(llm, case, PARAMS, processor.as_images)
    reference = Reference(checkpoint)
    model = peft.PeftModel.from_pretrained(reference._model, request.lora_path)  # It changes the model in place.
    if merge:
        model.merge_and_unload()
    result = compare(adapted, processor, reference)
    assert not result.mismatches(tolerance)
    assert compare(plain, processor, reference).scores.largest_error > 20 * tolerance
    return result


def hardest_case(name):
    recipe = tiny.RECIPES[name]
    cases = cases_for(recipe.modalities).values()
    return [case for case in cases if recipe.hears_video or not case.has_sound_in_video][-1]


FAMILIES = ("smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen2_5_omni", "gemma3", "gemma3n", "gemma4")


@pytest.mark.parametrize("name", [*FAMILIES, "gemma4_unified", "glm4v", "ernie", "whisper"])
def test_all_linear_layers_of_a_family(name, peft, tmp_path):
    base = tiny.build(name, tmp_path / "base")
    refused = ["embedding_projection"] if name == "gemma3n" else None
    request = trained(peft, base, tmp_path / "adapter", peft.LoraConfig(**EVERYWHERE, exclude_modules=refused))
    assert_as_transformers(peft, base, request, hardest_case(name))


# PEFT cannot merge a change to only one of two tied tables, so those of the vocabulary run unmerged.
MERGED = {
    "patterns": (
        "smolvlm",
        EVERYWHERE | {"rank_pattern": {"v_proj": 3, r"1\.mlp\..*": 12}, "alpha_pattern": {"fc1": 20}},
    ),
    "rsLoRA": ("qwen3", ATTENTION | {"use_rslora": True, "layers_to_transform": [1]}),
    "DoRA": ("qwen2_vl", EVERYWHERE | {"use_dora": True}),
    "DoRA on a convolution": ("qwen2_vl", {"target_modules": ["proj"], "use_dora": True}),
    "all biases": ("smolvlm", ATTENTION | {"bias": "all"}),
    "a bias of its own": ("qwen2", ATTENTION | {"lora_bias": True, "bias": "lora_only"}),
    "a whole projector": ("qwen2_5_vl", ATTENTION | {"modules_to_save": ["merger"]}),
    "Gemma's whole projector": ("gemma3", ATTENTION | {"modules_to_save": ["multi_modal_projector"]}),
    "orthogonal": ("qwen3", ATTENTION | {"init_lora_weights": "orthogonal"}),
}
UNMERGED = {
    "both tables": {"target_modules": ["embed_tokens", "lm_head"]},
    "both tables with DoRA": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "an embedding that stays tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "whole tables": ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]},
    "a whole embedding": ATTENTION | {"modules_to_save": ["embed_tokens"]},
    "a whole embedding that stays tied": ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "trained tokens": ATTENTION | {"trainable_token_indices": list(range(60, 100))},
    "trained tokens by module": ATTENTION | {"trainable_token_indices": {"embed_tokens": list(range(60, 100))}},
}


@pytest.mark.parametrize("kind", MERGED)
def test_kinds_of_adapter(kind, peft, tmp_path):
    name, options = MERGED[kind]
    base = tiny.build(name, tmp_path / "base")
    request = trained(peft, base, tmp_path / "adapter", peft.LoraConfig(**options), safe_serialization=kind != "rsLoRA")
    assert_as_transformers(peft, base, request, hardest_case(name))


@pytest.mark.parametrize("kind", UNMERGED)
@pytest.mark.parametrize(("name", "tied"), [("qwen3", False), ("gemma3_text", True)])
def test_the_vocabulary(kind, name, tied, peft, tmp_path):
    base = tiny.build(name, tmp_path / "base", tie_word_embeddings=tied)
    request = trained(peft, base, tmp_path / "adapter", peft.LoraConfig(**UNMERGED[kind]))
    assert_as_transformers(peft, base, request, hardest_case(name), merge=False)


REFUSED = {
    "IA3": lambda peft: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    "PROMPT_TUNING": lambda peft: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "pissa": lambda peft: peft.LoraConfig(init_lora_weights="pissa", **ATTENTION),
    "olora": lambda peft: peft.LoraConfig(init_lora_weights="olora", **ATTENTION),
    "layer_replication": lambda peft: peft.LoraConfig(layer_replication=[(0, 2), (1, 2)], **ATTENTION),
    "alora_invocation_tokens": lambda peft: peft.LoraConfig(
        task_type="CAUSAL_LM", alora_invocation_tokens=[5], **ATTENTION
    ),
    "target_parameters": lambda peft: peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]),
    "input_layernorm": lambda peft: peft.LoraConfig(modules_to_save=["input_layernorm"], **ATTENTION),
}


@pytest.mark.parametrize("word", REFUSED)
def test_the_rest_is_refused_by_name(word, peft, tmp_path):
    base = tiny.build("qwen3_moe", tmp_path / "base")
    request = trained(peft, base, tmp_path / "adapter", REFUSED[word](peft))
    with LLM(base, enable_lora=True, device="cpu") as llm, pytest.raises(RequestError, match=word):
        llm.generate("Hi", lora_request=request)


def test_the_real_smolvlm(peft, tmp_path, record_property):
    base = Checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct").name
    request = trained(peft, base, tmp_path, peft.LoraConfig(r=16, lora_alpha=16, **EVERYWHERE), size=0.05)
    case = cases_for(["image"])["image"]
    case = type(case)(case.messages, {"do_image_splitting": False})
    result = assert_as_transformers(peft, base, request, case, tolerance=2e-3)
    record_property("largest_error", result.scores.largest_error)
