"""How the reference's tokenizer classes split a text into words."""

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from mirada.prompt.text.tokenizers.sentencepiece import SPACE

# For these tokenizer classes the reference takes only the vocabulary from the files, and splits text in the
# class's own way. None is the byte-level splitter's built-in pattern; the others also compose accents first.
WORD_PATTERNS = {
    "GPT2Tokenizer": None,
    "WhisperTokenizer": None,
    "Qwen2Tokenizer": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    "Qwen3_5Tokenizer": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}


def split_words(backend: tokenizers.Tokenizer, pattern: str | None, prefix_space: bool) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=pattern is None)
    if pattern is not None:
        words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
        backend.normalizer = normalizers.NFC()


def with_metaspace(stored: tokenizers.Tokenizer, prefix_space: bool, legacy: bool) -> tokenizers.Tokenizer:
    """Older files put a space after every special token. The reference does so only if `legacy` is set."""
    backend = tokenizers.Tokenizer(stored.model)
    if not prefix_space:
        scheme = "never"
    elif legacy:
        scheme = "always"
    else:
        scheme = "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix_space))])
    if stored.post_processor is not None:
        backend.post_processor = stored.post_processor
    backend.add_tokens([token for _, token in sorted(stored.get_added_tokens_decoder().items())])
    return backend
