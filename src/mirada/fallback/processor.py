"""transformers' processor, which makes a prompt's tokens and tensors from its text and its decoded media."""

import contextlib
import copy
import functools
import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import transformers
from PIL import Image
from torch.utils._pytree import tree_leaves

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.config.settings import MODALITIES
from mirada.core.errors import RequestError
from mirada.fallback.checkpoint import cause_of
from mirada.families.parts.video.frames import stated_rate
from mirada.ops.memory import is_shortage
from mirada.prompt.text.template import ChatTemplate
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
    covered_seconds: float = 0
    """The length of the part that the frames were picked from."""


class _TokenizerFiles(Checkpoint):
    """The processor's tokenizer and template, as files for Mirada's own.

    The checkpoint's may be of another form, or lack tokens that the processor adds as it loads.
    """

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self.name = "the processor"
        self.config = Config({}, "")
        self._files = {
            "tokenizer.json": tokenizer.backend_tokenizer.to_str(),
            "tokenizer_config.json": json.dumps(tokenizer.special_tokens_map),
            "chat_template.jinja": template,
        }

    def text(self, file: str) -> str | None:
        return self._files.get(file)


class PromptProcessor:
    """Safe to use from many threads."""

    def __init__(self, processor: Any, config: Any, tokenizer: Any) -> None:
        self._processor = processor
        self.tokenizer = tokenizer
        template = getattr(processor, "chat_template", None) or tokenizer.chat_template
        self.template: str | None = template.get("default") if isinstance(template, dict) else template or None
        self.tokenizer_files: Checkpoint | None = _TokenizerFiles(tokenizer, self.template)
        delete_when_normalising(tokenizer.backend_tokenizer, JOINER)
        # A checkpoint's template runs only in Mirada's sandbox, which is stricter than that of transformers.
        self._compiled = functools.cache(functools.partial(ChatTemplate, special_tokens=tokenizer.special_tokens_map))
        self.adds_token_types = False
        """The proof sets it for a model that cannot do without them, where the processor leaves them out."""
        self._lock = threading.Lock()  # The tokenizer changes its own settings in each call.

        self._needs_fps = False
        self.parts: dict[str, Any] = {}
        """For each modality that it takes, the part of it that makes the tensors."""
        for modality, names in _PARTS.items():
            for name in names:
                if part := getattr(self._processor, name, None):
                    self.parts.setdefault(modality, part)
        for part in self.parts.values():
            _forbid_fetching(part)
        self.sample_rate: int = getattr(self.parts.get("audio"), "sampling_rate", 16_000)
        self.media_ids = self._media_ids(config)
        """The tokens that stand for media in a processed prompt."""
        chosen = {modality: self._chosen_template(modality) for modality in self.parts}
        self.other_templates = {modality: one for modality, one in chosen.items() if one and one != self.template}
        """Those that it uses in place of the checkpoint's, for a chat with that modality."""
        self.placeholders = {modality: self._placeholder(modality) for modality in self.parts}
        """It is empty for a modality whose place the processor chooses itself."""
        spelt = (str(value) for name, value in vars(self._processor).items() if re.search("token|tag", name))
        self.markers = tuple(text for text in spelt if is_markup(text) and not re.search(r"\s", text))
        """All the markup that it looks for or writes."""
        self._needs_fps = "video" in self.parts and self._reads_fps()

    def __call__(self, text: str, items: Sequence[DecodedItem], options: Mapping[str, Any], is_chat: bool) -> Tensors:
        """The items of each modality take that modality's placeholders in turn."""
        try:
            with self._lock:
                tensors = dict(self._process(text, items, options, is_chat))
                truncation = self.tokenizer.backend_tokenizer.truncation
        except Exception as error:
            if is_shortage(error):
                raise RequestError("the prompt's media does not fit the free memory; send less of it") from None
            problem = f"the model's processor refuses the prompt: {cause_of(error)}"
            raise RequestError(problem.replace(JOINER, "")) from None
        if truncation and tensors["input_ids"].shape[1] >= truncation["max_length"]:
            raise RequestError(f"the model's processor would cut the prompt to {truncation['max_length']} tokens")
        tensors.pop("video_metadata", None)
        return tensors

    def with_question(self, items: Sequence[DecodedItem], options: Mapping[str, Any], text: str = QUESTION) -> Tensors:
        """A short prompt about these items alone."""
        modalities = tuple(item.modality for item in items)
        placeholders = [self.placeholders[modality] for modality in modalities]
        chat = self._chat(modalities, text) if all(placeholders) else None
        return self(chat or "".join(placeholders) + text, items, options, is_chat=bool(chat))

    def example(self, modality: str, index: int = 0) -> DecodedItem:
        """Noise, of which each next one is larger. Pictures are long and low, since that makes the fewest tiles."""
        random = np.random.default_rng(index)
        if modality == "audio":
            return DecodedItem(modality, random.uniform(-0.3, 0.3, (1 + index) * self.sample_rate).astype(np.float32))
        frames = 2 if modality == "video" else 1
        pixels = random.integers(0, 256, (frames, 96 + 64 * index, 400 + 64 * index, 3), np.uint8)
        return DecodedItem(modality, pixels, timestamps=(0.0, 1.0), frame_rate=1, seconds=2, covered_seconds=2)

    def template_for(self, modalities: Sequence[str]) -> str | None:
        """None where the checkpoint's own serves."""
        return next((self.other_templates[one] for one in modalities if one in self.other_templates), None)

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
        if self.adds_token_types:
            keywords["return_mm_token_type_ids"] = True
        errors = []
        for form in _forms_of(keywords, is_chat):
            try:
                tensors = self._processor(text=text, **form)
                if len(tensors["input_ids"]) != 1:
                    raise ValueError(f"it does not make one prompt of a text and {len(items)} item(s)")
                return tensors
            except (ValueError, TypeError, RuntimeError, AttributeError) as error:
                if is_shortage(error):
                    raise
                errors.append(error)
        raise errors[0]

    @staticmethod
    def _question(modalities: Sequence[str], text: str) -> dict[str, Any]:
        parts = [{"type": modality} for modality in modalities]
        return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}

    def _chat(self, modalities: Sequence[str], text: str) -> str | None:
        """None if the checkpoint's template cannot write that."""
        template = self.template_for(modalities) or self.template
        if template is None:
            return None
        messages = [self._question(modalities, text)]
        try:
            chat = self._compiled(template).render(messages)
        except RequestError:
            return None
        return chat if text in chat and repr(text) not in chat else None

    def _chosen_template(self, modality: str) -> str | None:
        """A processor may bring a template of its own. That shows only in what it hands on to its base class."""
        chosen = [None]
        spied_on = copy.copy(self._processor)
        spied_on._resolve_chat_template = chosen.append
        with contextlib.suppress(Exception):  # It is left without any template, so it goes no further.
            spied_on.apply_chat_template([self._question([modality], QUESTION)])
        return chosen[-1]

    def _placeholder(self, modality: str) -> str:
        token = str(getattr(self._processor, f"{modality}_token", None) or "")
        chat = self._chat([modality], QUESTION)
        is_written = chat is None or token in chat
        # Some processors put the media tokens in by themselves, and of those some would add them to a placeholder.
        unasked = self._count_media_tokens(QUESTION, modality)
        if chat and not token and unasked == 0:
            # Others know no placeholder, and leave it to the template to write all of an item's tokens.
            before, _, after = (self._chat([], QUESTION) or "").partition(QUESTION)
            whole_item = chat.removeprefix(before).removesuffix(QUESTION + after)
            if self._count_media_tokens(whole_item + QUESTION, modality):
                return whole_item
        if unasked is not None:
            asked = self._count_media_tokens(token + QUESTION, modality)
            if asked is None or (unasked and not (is_written and asked == unasked)):
                return ""
        if chat is None or is_written:
            return token
        # The template may write another spelling, which the processor then replaces.
        without = self._chat([], QUESTION) or ""
        written = [markup for markup in re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", chat) if markup not in without]
        return written[0] if len(written) == 1 else token

    def _count_media_tokens(self, text: str, modality: str) -> int | None:
        """None if it refuses the text with one item."""
        try:
            return len(self.media_tokens(self(text, [self.example(modality)], {}, is_chat=False)))
        except RequestError:
            return None

    def _reads_fps(self) -> bool:
        """Some processors space the frames by this keyword or its default, whatever the metadata says."""
        try:
            slow, fast = (self.with_question([self.example("video")], {"fps": fps}) for fps in (1.0, 4.0))
        except RequestError:
            return False
        return not are_equal(slow, fast)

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
            keywords["return_metadata"] = True
            if self._needs_fps:
                rates = [len(video.data) / video.covered_seconds for video in videos]
                if not np.allclose(rates, rates[0], rtol=0.01):
                    raise RequestError("it takes one rate of frames for all the videos of a prompt; give fps")
                keywords["fps"] = stated_rate(rates[0])
        if sounds := [item.data.copy() for item in items if item.modality == "audio"]:
            keywords["audio"] = sounds
            keywords["sampling_rate"] = self.sample_rate
        return keywords


def are_equal(one: Tensors, other: Tensors) -> bool:
    return all(torch.equal(value, other[name]) for name, value in one.items() if isinstance(value, torch.Tensor))


def _forms_of(keywords: dict[str, Any], is_chat: bool) -> list[dict[str, Any]]:
    """Processors differ in how they take the same media. The first form that one accepts is used."""
    forms = [keywords]
    if "images" in keywords:
        (images,) = keywords["images"]
        # transformers nests a chat's images. A single one beside a raw prompt is usually given bare.
        place = 0 if len(images) == 1 and not is_chat else 1
        forms.insert(place, keywords | {"images": images})
    if "videos" in keywords and "do_resize" not in keywords:
        forms.append(keywords | {"do_resize": True})  # Some expect whoever decodes the frames to resize them.
    return forms


def _forbid_fetching(part: Any) -> None:
    """A processor may take a piece of the prompt's text for a URL or a path, and would read that past all guards."""

    def guarded(fetch: Callable[..., Any], given: Any, *args: Any, **keywords: Any) -> Any:
        if any(isinstance(leaf, str) for leaf in tree_leaves(given)):
            raise RequestError("it takes the prompt's text for the address of a file")
        return fetch(given, *args, **keywords)

    for name in ("fetch_images", "fetch_videos", "fetch_audio"):
        if hasattr(part, name):
            setattr(part, name, functools.partial(guarded, getattr(part, name)))


def _metadata(video: DecodedItem) -> Any:
    """transformers takes a frame's time to be its index over the rate, so uneven frames are counted in milliseconds."""
    times = np.array(video.timestamps)
    rate = video.frame_rate
    if np.abs(np.round(times * rate) / rate - times).max() > 1 / _MILLISECONDS:
        rate = _MILLISECONDS
    _, height, width, _ = video.data.shape
    return transformers.video_utils.VideoMetadata(
        # Processors work out from this how far apart the frames are, so what `start` and `end` cut off must not count.
        total_num_frames=max(round(video.covered_seconds * rate), 1),
        fps=rate,
        width=width,
        height=height,
        duration=video.seconds,
        frames_indices=np.round(times * rate).astype(int).tolist(),
    )
