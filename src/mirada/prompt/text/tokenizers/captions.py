"""The tokenizer classes of models that were trained on captions. They clean a text up before they split it."""

import string

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
from mirada.prompt.text.tokenizers.sentencepiece import SPACE, unigram_from_sentencepiece

_START = "<|startoftext|>"
_END = "<|endoftext|>"
_WORD_END = "</w>"
_WORDS = r"<\|(?:start|end)oftext\|>|'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_PUNCTUATION = "[" + "".join(f"\\{mark}" for mark in string.punctuation) + "]"
_FINAL_SIGMA = Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})")  # Python's lower() knows it; the library's does not.


def for_captions(checkpoint: Checkpoint, config: Config, kind: str) -> tokenizers.Tokenizer | None:
    """None for another class, or where tokenizer.json has to be taken as it is."""
    try:
        if kind == "CLIPTokenizer":
            return _clip(checkpoint)
        if kind == "SiglipTokenizer":
            [file] = checkpoint.fetch(["spiece.model"])
            if file.is_file():
                return _siglip(file.read_bytes(), config.flag("do_lower_case", True))
    except Exception as error:  # The library raises a plain Exception.
        raise CheckpointError(f"the tokenizer of {checkpoint.name} cannot be read: {error}") from None
    return None


def lower_cased(then: normalizers.Normalizer | None) -> normalizers.Normalizer:
    steps = [normalizers.Replace(_FINAL_SIGMA, "ς"), normalizers.Lowercase()]
    return normalizers.Sequence(steps if then is None else [*steps, then])


def _clip(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    text = checkpoint.text("tokenizer.json")
    if text is not None:
        backend = tokenizers.Tokenizer.from_str(text)
        backend.no_truncation()
        backend.no_padding()
    else:
        files = map(str, checkpoint.fetch(["vocab.json", "merges.txt"]))
        backend = tokenizers.Tokenizer(models.BPE.from_file(*files, unk_token=_END, end_of_word_suffix=_WORD_END))
        backend.add_special_tokens([_START, _END])
    spaces = normalizers.Replace(Regex(r"\s+"), " ")
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), spaces, normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(_WORD_END, " ")])
    return _framed(backend, _START, "$A", _END)


def _siglip(file: bytes, lower: bool) -> tokenizers.Tokenizer:
    backend = unigram_from_sentencepiece(file)
    steps = [lower_cased(None)] if lower else []
    steps.append(normalizers.Replace(Regex(_PUNCTUATION), ""))
    steps.append(normalizers.Replace(Regex(rf"[\s\x1c-\x1f{SPACE}]+"), " "))
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex(" +"), " "), normalizers.Strip()])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE)
    backend.decoder = decoders.Metaspace(SPACE)
    backend.add_special_tokens(
        [AddedToken(token, lstrip=True, rstrip=True, normalized=False) for token in ("</s>", "<unk>")]
    )
    return _framed(backend, "$A", "</s>")


def _framed(backend: tokenizers.Tokenizer, *template: str) -> tokenizers.Tokenizer:
    """Puts special tokens around each text, for which "$A" stands in `template`."""
    marks = [(mark, backend.token_to_id(mark)) for mark in template if mark != "$A"]
    backend.post_processor = processors.TemplateProcessing(" ".join(template), None, marks)
    return backend
