"""Mistral's models that hear have neither a tokenizer.json nor a chat template: mistral-common builds their prompts."""

import base64
import json

import transformers

_SPECIAL_TOKENS = 64
_AUDIO = 24  # The processor takes this id for granted.


def tekken_tokenizer(folder, audio):
    """One token for each byte. `audio` is laid over the file's settings for sound."""
    from mistral_common.tokens.tokenizers.base import SpecialTokens

    specials = [token.value for token in SpecialTokens if token != SpecialTokens.audio]
    specials.insert(_AUDIO, SpecialTokens.audio.value)
    values = {
        "config": {
            "version": "v7",
            "pattern": r"\s+|\S+",
            "default_vocab_size": _SPECIAL_TOKENS + 256,
            "default_num_special_tokens": _SPECIAL_TOKENS,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(bytes([rank])).decode(), "token_str": None}
            for rank in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(specials)
        ],
        "audio": {
            "sampling_rate": 16_000,
            "frame_rate": 12.5,
            "audio_encoding_config": {"num_mel_bins": 128, "hop_length": 160, "window_size": 400},
            **audio,
        },
    }
    path = folder / "tekken.json"
    path.write_text(json.dumps(values))
    return transformers.MistralCommonBackend(path)
