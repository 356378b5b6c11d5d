"""transformers' processor, which makes a prompt's tokens and tensors from its text and its decoded media."""

import contextlib
import functools
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import transformers
from PIL import Image

from mirada.checkpoint.files import Checkpoint
from mirada.core.config.settings import MODALITIES
from mirada.core.errors import RequestError
from mirada.fallback.checkpoint import cause_of
from mirada.ops.memory import is_shortage
from mirada.prompt.text.token_kinds import is_markup
from mirada.prompt.text.tokenizer import JOINER
from mirada.prompt.text.tokenizers.vocabulary import delete_when_normalising

Tensors = Mapping[str, Any]
"""What the processor gives for one prompt, as the model's keywords. `input_ids` is [1, tokens]."""

QUESTION = "What is this?"
_PARTS = {
    "image": ("image_processor",),
    "video": ("video_processor",),
    "audio": ("audio_processor", "feature_extractor"),
}
_MILLISECONDS = 1000


@dataclass(frozen=True, eq=False)
class DecodedItem:
    modality: str
    data: npt.NDArray[Any]
    """[frames, height, width, 3] bytes, or [samples] float32."""
    timestamps: tuple[float, ...] = ()
    """Of a video's frames, in seconds."""
    frame_rate: float = 0
    seconds: float = 0
    """These two are those of the whole video."""


class Processor:
    """Safe to use from many threads."""

    tokenizer_files: Checkpoint | None = None

    def __init__(self, processor: Any, config: Any, tokenizer: Any) -> None:
        self._processor = processor
        self.tokenizer = tokenizer
        delete_when_normalising(tokenizer.backend_tokenizer, JOINER)
        self._lock = threading.Lock()  # The tokenizer changes its own settings in each call.

        self.parts: dict[str, Any] = {}
        """For each modality that it takes, the part of it that makes the tensors."""
        for modality, names in _PARTS.items():
            for name in names:
                if part := getattr(self._processor, name, None):
                    self.parts.setdefault(modality, part)
        self.sample_rate: int = getattr(self.parts.get("audio"), "sampling_rate", 16_000)
        self.placeholders = {modality: self._placeholder(modality) for modality in self.parts}
        """It is empty for a modality whose place the processor chooses itself."""
        self.media_ids = self._media_ids(config)
        """The tokens that stand for media in a processed prompt."""
        spelt = (str(value) for name, value in vars(self._processor).items() if re.search("token|tag", name))
        self.markers = tuple(text for text in spelt if is_markup(text) and not re.search(r"\s", text))
        """All the markup that it looks for or writes."""

    def __call__(self, text: str, items: Sequence[DecodedItem], options: Mapping[str, Any], is_chat: bool) -> Tensors:
        """The items of each modality take that modality's placeholders in turn."""
        try:
            with self._lock:
                tensors = dict(self._process(text, items, options, is_chat))
        except Exception as error:
            if is_shortage(error):
                raise RequestError("the prompt's media does not fit the free memory; send less of it") from None
            problem = f"the model's processor refuses the prompt: {cause_of(error)}"
            raise RequestError(problem.replace(JOINER, "")) from None
        if len(tensors.get("input_ids", ())) != 1:
            raise RequestError(f"the model's processor does not make one prompt of a text and {len(items)} item(s)")
        tensors.pop("video_metadata", None)
        return tensors

    def with_question(self, items: Sequence[DecodedItem], options: Mapping[str, Any], text: str = QUESTION) -> Tensors:
        """A short prompt about these items alone."""
        modalities = tuple(item.modality for item in items)
        if chat := self._chat(modalities, text):
            return self(chat, items, options, is_chat=True)
        with contextlib.suppress(RequestError):  # Some processors put the media tokens in by themselves.
            tensors = self(text, items, options, is_chat=False)
            if self.media_tokens(tensors):
                return tensors
        placeholders = "".join(self.placeholders[modality] for modality in modalities)
        return self(placeholders + text, items, options, is_chat=False)

    def is_media(self, tensors: Tensors) -> torch.Tensor:
        """[tokens] bool"""
        ids = tensors["input_ids"][0]
        return torch.isin(ids, torch.tensor(self.media_ids, dtype=ids.dtype))

    def media_tokens(self, tensors: Tensors) -> list[int]:
        ids: list[int] = tensors["input_ids"][0][self.is_media(tensors)].tolist()
        return ids

    @functools.cached_property
    def option_names(self) -> frozenset[str]:
        """The keywords that it takes for media."""
        groups = getattr(getattr(self._processor, "valid_processor_kwargs", None), "__annotations__", {})
        kinds = [groups.get(name) for name in ("images_kwargs", "videos_kwargs", "audio_kwargs")]
        kinds += [getattr(part, "valid_kwargs", None) for part in self.parts.values()]
        return frozenset(name for kind in kinds for name in getattr(kind, "__annotations__", ()))

    def _process(self, text: str, items: Sequence[DecodedItem], options: Mapping[str, Any], is_chat: bool) -> Any:
        keywords = {**options, **self._media_keywords(items), "return_tensors": "pt"}
        # This is transformers' own rule: some templates write the first token, and others leave it to the tokenizer.
        if is_chat and self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token):
            keywords["add_special_tokens"] = False
        return self._processor(text=text, **keywords)

    @staticmethod
    def _question(modalities: Sequence[str], text: str) -> dict[str, Any]:
        parts = [{"type": modality} for modality in modalities]
        return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}

    def _chat(self, modalities: Sequence[str], text: str) -> str | None:
        """None if the checkpoint's template cannot write that."""
        messages = [self._question(modalities, text)]
        try:
            template = self._processor.chat_template or self.tokenizer.chat_template
            if isinstance(template, dict):
                template = template["default"]
            chat = self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # A template is a program, and may raise anything.
            return None
        return str(chat) if text in chat and repr(text) not in chat else None

    def _placeholder(self, modality: str) -> str:
        token = str(getattr(self._processor, f"{modality}_token", None) or "")
        chat = self._chat([modality], QUESTION)
        if chat is None or token in chat:
            return token
        # The template writes another spelling, which the processor then replaces, or nothing at all.
        without = self._chat([], QUESTION) or ""
        written = [markup for markup in re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", chat) if markup not in without]
        return written[0] if len(written) == 1 else ""

    def _media_ids(self, config: Any) -> list[int]:
        ids = set()
        for modality in MODALITIES:
            found = [getattr(config, f"{modality}_token_{ending}", None) for ending in ("id", "index")]
            found.append(getattr(self._processor, f"{modality}_token_id", None))
            valid = [token for token in found if isinstance(token, int) and 0 <= token < len(self.tokenizer)]
            if modality in self.parts:
                ids.update(valid[:1])
        return sorted(ids)

    def _media_keywords(self, items: Sequence[DecodedItem]) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if images := [Image.fromarray(item.data[0]) for item in items if item.modality == "image"]:
            keywords["images"] = [images]
        if videos := [item for item in items if item.modality == "video"]:
            # With the channels first, a frame that is three pixels high cannot be mistaken.
            keywords["videos"] = [[torch.tensor(video.data).permute(0, 3, 1, 2) for video in videos]]
            keywords["video_metadata"] = [_metadata(video) for video in videos]
            keywords["do_sample_frames"] = False
        if sounds := [item.data.copy() for item in items if item.modality == "audio"]:
            keywords["audio"] = sounds
            keywords["sampling_rate"] = self.sample_rate
        return keywords


def _metadata(video: DecodedItem) -> Any:
    """transformers takes a frame's time to be its index over the rate, so uneven frames are counted in milliseconds."""
    times = np.array(video.timestamps)
    rate = video.frame_rate
    if np.abs(np.round(times * rate) / rate - times).max() > 1 / _MILLISECONDS:
        rate = _MILLISECONDS
    _, height, width, _ = video.data.shape
    return transformers.video_utils.VideoMetadata(
        total_num_frames=round(video.seconds * rate),
        fps=rate,
        width=width,
        height=height,
        duration=video.seconds,
        frames_indices=np.round(times * rate).astype(int).tolist(),
    )
