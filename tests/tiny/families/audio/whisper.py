"""By default a window is 250 rows of 20 ms, so 5 s."""

import transformers

from tests.tiny.shared import HIDDEN, VOCABULARY, Recipe, byte_tokenizer


def whisper(seconds=5, bands=20, **changes):
    marks = ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    plain = byte_tokenizer(marks)
    tokenizer = transformers.WhisperTokenizer(vocab=plain.get_vocab(), merges=[], extra_special_tokens=marks)
    end, start, _ = tokenizer.convert_tokens_to_ids(marks)
    sizes = {
        "vocab_size": VOCABULARY,
        "d_model": HIDDEN,
        "num_mel_bins": bands,
        "max_source_positions": 50 * seconds,
        "max_target_positions": 128,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 72,
        "decoder_layers": 3,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 96,
    }
    ids = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    config = transformers.WhisperConfig(**sizes | ids | changes, begin_suppress_tokens=None)
    features = transformers.WhisperFeatureExtractor(feature_size=bands, chunk_length=seconds)
    return transformers.WhisperForConditionalGeneration(config), transformers.WhisperProcessor(features, tokenizer)


VARIANTS = {"untied": {"tie_word_embeddings": False}}

RECIPES = {"whisper": Recipe("WhisperForConditionalGeneration", whisper, ("audio",), VARIANTS)}
