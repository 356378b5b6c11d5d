"""Tiny checkpoints that llama.cpp takes: wide enough for blocks of 256, and with a vocabulary that it knows.

What a GGUF file does not hold, such as the size of a tower's windows, is as in the published models.
"""

from unittest import mock

import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.prompt.text.tokenizers.gguf import from_gguf
from tests import tiny
from tests.checkpoint.gguf.llama_cpp import source_folder
from tests.tiny.families import gemma, gemma_media, gemma_text, llama, qwen, qwen3_5

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDTH = 256
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 512, "num_attention_heads": 8}
_TEXT = _SIZES | {"vocab_size": 49344}
_QWEN2 = _TEXT | {"num_attention_heads": 16}
_EXPERTS = {"moe_intermediate_size": 512}  # The reference misreads square experts in the published layout.
_OUTPUT = {"out_hidden_size": WIDTH}
_QWEN3_TOWER = {"vision": _OUTPUT | {"intermediate_size": 64}}
_QWEN_VOCABULARY = {"vocab_size": 151936, "tie_word_embeddings": True}
_DELTA_NET = _TEXT | _QWEN_VOCABULARY | _QWEN3_TOWER | qwen3_5.PUBLISHED | {"linear_value_head_dim": 64}
_GEMMA3 = _TEXT | {
    "vocab_size": 49296,  # The converter drops rows that are far beyond the last token.
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "num_hidden_layers": 7,
    "layer_types": [gemma_text.FULL if index == 5 else gemma_text.SLIDING for index in range(7)],
}
_GEMMA4 = _SIZES | {"head_dim": 32, "global_head_dim": 64}
_GEMMA4_TOWER = {"rms_norm_eps": 1e-6}
_GEMMA4_SOUND = {"attention_logit_cap": 50.0, "gradient_clipping": 1e10, "rms_norm_eps": 1e-6}
_LLAMA3_ROPE = llama.VARIANTS["llama3"]["rope"] | {"original_max_position_embeddings": 8192, "rope_theta": 1e4}
_LLAMA3 = {"rope": _LLAMA3_ROPE, "max_position_embeddings": 16384, "attention_bias": True}

OPTIONS = {
    "llama": _TEXT | _LLAMA3,
    "qwen2": _QWEN2 | _QWEN_VOCABULARY,
    "qwen3": _TEXT | {"rope": llama.VARIANTS["yarn-tuned"]["rope"]},
    "qwen3_moe": _TEXT | _EXPERTS,
    "qwen2_vl": _QWEN2 | {"vision": {"hidden_size": WIDTH, "depth": 3}},
    "qwen2_5_vl": _QWEN2 | {"vision": _OUTPUT | {"window_size": 112}},
    "qwen3_vl": _TEXT | _QWEN3_TOWER | {"tie_word_embeddings": True},
    "qwen3_vl_moe": _TEXT | _EXPERTS | _QWEN3_TOWER | {"edit": qwen.published_experts, "old_config": True},
    "qwen3_5": _DELTA_NET,
    "qwen3_5_moe": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 256},
    "gemma3": gemma_media.GEMMA3_VARIANTS["published"]
    | {"text": _GEMMA3, "image_processor": {"image_seq_length": gemma_media.GEMMA3_TOKENS}},
    "gemma3n_text": _SIZES | {"head_dim": 32, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 49294},
    "gemma4": {
        "text": _GEMMA4 | {"hidden_size_per_layer_input": 256},
        "vision": _GEMMA4_TOWER,
        "audio": _GEMMA4_SOUND,
    },
    "gemma4_moe": {"text": _GEMMA4 | _EXPERTS, "vision": _GEMMA4_TOWER, "pooling": 3},
    "gemma4_unified": {"text": _GEMMA4},
}


def build(name, folder):
    # transformers gives these models Qwen's way of splitting text, whatever their files say.
    is_qwens = OPTIONS[name].get("vocab_size") == _QWEN_VOCABULARY["vocab_size"]
    with (
        mock.patch.object(llama, "byte_tokenizer", _known_tokenizer),
        mock.patch.object(qwen, "byte_tokenizer", _qwen_tokenizer if is_qwens else _known_tokenizer),
        mock.patch.object(gemma, "gemma_tokenizer", _gemma3_tokenizer),
        mock.patch.object(gemma_media, "gemma_tokenizer", _gemma3_tokenizer if name == "gemma3" else _GEMMA_TOKENIZER),
    ):
        tiny.build(name, folder, **OPTIONS[name])
    if name == "gemma4_unified":
        tiny.edit_json(folder / "config.json", _with_published_epsilons)
    if name == "gemma3":
        tiny.edit_weights(folder, _with_projection_in_float16)
    return folder


def _with_projection_in_float16(weights):
    """The converter stores it so, whatever it is asked for."""
    name = "multi_modal_projector.mm_input_projection_weight"
    weights[name] = weights[name].half().float()


def _with_published_epsilons(config):
    for part in ("vision_config", "audio_config"):
        config[part]["rms_norm_eps"] = 1e-6


def _known_tokenizer(specials, **roles):
    """The converter refuses a byte-level vocabulary that it has not met, so this is SmolVLM's."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLVLM, "tokenizer.json"))
    tokenizer.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def _qwen_tokenizer(specials, **roles):
    file = GgufFile(source_folder() / "models/ggml-vocab-qwen2.gguf")
    vocabulary = {token: index for index, token in enumerate(file.strings("tokenizer.ggml.tokens")[:151643])}
    merges = [tuple(merge.split(" ")) for merge in file.strings("tokenizer.ggml.merges")]
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, merges, **roles)
    tokenizer.add_tokens(specials, special_tokens=True)
    return tokenizer


def _gemma3_tokenizer(marks, media_tokens, roles):
    specials = ["<pad>", "<eos>", "<bos>", *marks, *media_tokens]
    return _known_tokenizer(
        specials, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", extra_special_tokens=roles
    )


_GEMMA_TOKENIZER = gemma_media.gemma_tokenizer


def tokenizer_of(path):
    """Of a file that holds nothing but a vocabulary."""
    checkpoint = GgufCheckpoint.__new__(GgufCheckpoint)
    checkpoint.model = GgufFile(path)
    checkpoint.tokens = checkpoint.model.strings("tokenizer.ggml.tokens")
    checkpoint.stored_tokens = len(checkpoint.tokens)
    return from_gguf(checkpoint)
