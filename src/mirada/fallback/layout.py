"""What is known of such a model before its weights are loaded.

Only the processor knows how many tokens an item takes, and it must see the pixels. So an item is first planned as it
is, and decoded whole into one unit. `FallbackBuilder` then passes that to the processor, and completes the plan.
"""

import contextlib
import dataclasses
import importlib.util
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import transformers

from mirada.checkpoint.files import Checkpoint
from mirada.core.config.settings import MODALITIES
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Samples, Size, Unit, VideoProbe
from mirada.core.utils.extras import missing_extra
from mirada.fallback.checkpoint import model_class_of, quietly, read_config, refusal, refusing
from mirada.fallback.messages import MessageProcessor
from mirada.fallback.options import FallbackOptions
from mirada.fallback.processor import PromptProcessor
from mirada.families.base import Layout
from mirada.families.parts.video.frames import MOST_FRAMES, FrameOptions, choose_frames, stated_rate
from mirada.families.parts.video.pickers import pick_evenly
from mirada.layers.config import DecoderConfig
from mirada.media.image.item import Picture

USUAL_FRAMES = 32  # A processor that does not choose frames itself gets no more, unless the user says so.
MOST_VIDEO_BYTES = 1 << 30  # The processor takes all of a video's frames at once, and at their full size.
# Many processors scale the short side to a fixed size, so a thin strip would come to gigabytes.
MOST_ASPECT_RATIOS = {"image": 200, "video": 20}
UNSTATED_CONTEXT = 8192
_TOKENIZER_FILES = ["tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "tekken.json"]
_DETAIL_IS_UNUSED = 'detail "low" has no effect on a model that runs through transformers'


@dataclass(frozen=True, kw_only=True)
class UnprocessedPlan(MediaPlan):
    keywords: Mapping[str, Any]
    """For the processor."""
    frame_rate: float = 0
    seconds: float = 0
    """These two are those of the whole video."""
    covered_seconds: float = 0
    """The length of the part that the frames were picked from."""

    @property
    def decoded_bytes(self) -> int:
        if self.type == "audio":
            return 4 * len(self.sound or ())
        return 3 * self.size.width * self.size.height * len(self.timestamps or [0])


@dataclass(frozen=True)
class Findings:
    """What the proof at load has shown. The defaults serve for planning without weights."""

    is_native: bool = True
    """Whether Mirada's decoder computes the text."""
    takes_rows: bool = True
    """Whether media only replaces the embeddings of its tokens. Only then can it be encoded apart, and be cached."""
    separable: frozenset[str] = frozenset(MODALITIES)
    """The modalities in which an item's rows do not depend on the other items."""
    reading_text: frozenset[str] = frozenset()
    """Those in which they depend on the prompt's text."""
    safely_padded: frozenset[str] = frozenset()
    """The processor's tensors in which an item was padded to a larger one, and still gave the same rows."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Why a modality of the processor cannot be used."""


class FallbackLayout(Layout):
    prompt_builder = "mirada.fallback.builder:FallbackBuilder"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        with quietly():
            self.model_class = model_class_of(checkpoint)
            self.config = read_config(checkpoint, self.model_class)
            self.processor = _load_processor(checkpoint, self.config)
        self.findings = Findings()
        processor = self.processor
        self.tokenizer_files = processor.tokenizer_files
        self.sample_rate = processor.sample_rate
        # Other layouts know these as a class, and this one only from its checkpoint.
        vars(self).update(
            placeholders=processor.placeholders,
            media_tokens=tuple(processor.tokenizer.convert_ids_to_tokens(processor.media_ids)),
            markers=processor.markers,
        )
        with refusing(checkpoint, "its config describes no language model"):
            self.text_config = self.config.get_text_config(decoder=True)
            self.decoder = DecoderConfig(
                # A media token may lie beyond the tokens that the model can write.
                vocabulary=max(self.text_config.vocab_size, max(processor.media_ids, default=0) + 1),
                context=getattr(self.text_config, "max_position_embeddings", None) or UNSTATED_CONTEXT,
                width=self.text_config.hidden_size,
                layers=(),
                eps=0,
                tied=False,
            )
        self._chooses_frames = bool(getattr(processor.parts.get("video"), "do_sample_frames", False))
        most_frames = MOST_FRAMES if self._chooses_frames else USUAL_FRAMES
        self.default_options = FallbackOptions(FrameOptions(fps=math.inf, min_frames=1, max_frames=most_frames))

    def override(self, options: FallbackOptions, given: Mapping[str, Any]) -> FallbackOptions:
        return options.override(given, self.processor)

    def low_detail(self, options: FallbackOptions) -> FallbackOptions:
        return dataclasses.replace(options, low_detail=True)

    def plan_image(self, probe: ImageProbe, options: FallbackOptions) -> UnprocessedPlan:
        _check_aspect_ratio("image", probe.size)
        warnings = (*probe.warnings, _DETAIL_IS_UNUSED) if options.low_detail else probe.warnings
        return _plan("image", options, source_size=probe.size, size=probe.size, warnings=warnings)

    def plan_video(self, probe: VideoProbe, options: FallbackOptions) -> UnprocessedPlan:
        _check_aspect_ratio("video", probe.size)
        frames = choose_frames(probe, options.frames, self._pick_frames)
        times = frames.times
        warnings = frames.warnings
        if not (self._chooses_frames or options.frames.asked) and len(times) == USUAL_FRAMES < len(probe.times):
            warnings += (f"{len(times)} of the video's {len(probe.times)} frames are used; num_frames changes that",)
        most = max(MOST_VIDEO_BYTES // (3 * probe.size.width * probe.size.height), 1)
        if len(times) > most:
            warnings += (f"{most} frames are used, not {len(times)}: the processor takes no more of this size",)
            times = tuple(_spread(times, most))
        span = max(probe.duration - float(probe.times[0]), 1e-3)
        return _plan(
            "video",
            options,
            source_size=probe.size,
            size=probe.size,
            warnings=warnings,
            timestamps=times,
            frame_rate=stated_rate(len(probe.times) / span),
            seconds=probe.duration,
            covered_seconds=len(frames.times) / frames.rate,
        )

    def plan_audio(self, probe: AudioProbe, options: FallbackOptions) -> UnprocessedPlan:
        return _plan("audio", options, sound=range(probe.samples), duration=probe.samples / probe.rate)

    def units(self, pictures: Iterable[Picture], plan: UnprocessedPlan) -> Iterable[Unit]:
        frames = np.empty((len(plan.timestamps or [0]), plan.size.height, plan.size.width, 3), np.uint8)
        for frame, picture in zip(frames, pictures, strict=True):
            frame[:] = np.asarray(picture if picture.size == plan.size else picture.resize(plan.size))
        return [Unit(frames, tokens=1)]

    def sound_units(self, samples: Samples, plan: UnprocessedPlan) -> Iterable[Unit]:
        return [Unit(samples[:, None], tokens=1, modality="audio")]

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> Any:
        raise RequestError("a model that runs through transformers takes no processed pixels or embeddings")

    def _pick_frames(self, total: int, rate: float, options: FrameOptions) -> Sequence[int]:
        """As the processor would, where it has a rule that fits this video."""
        if self._chooses_frames:
            asked = {"num_frames": options.num_frames} if options.num_frames else {}
            if options.fps_asked:
                asked = {"fps": options.fps}  # type: ignore[dict-item]
            metadata = transformers.video_utils.VideoMetadata(total, fps=rate, duration=total / rate)
            with contextlib.suppress(Exception):  # Most refuse a video that has fewer frames than they want.
                chosen = self.processor.parts["video"].sample_frames(metadata=metadata, **asked)
                indices = [min(int(index), total - 1) for index in chosen]
                return _spread(indices, options.max_frames) or [0]
            if not options.asked:
                options = dataclasses.replace(options, max_frames=USUAL_FRAMES)
        return pick_evenly(total, rate, dataclasses.replace(options, fps=min(options.fps, 2 * rate)))


def _load_processor(checkpoint: Checkpoint, config: Any) -> PromptProcessor:
    keywords = {"trust_remote_code": False, "local_files_only": True}
    if (checkpoint.folder / "tokenizer.json").exists():
        keywords["mistral_format"] = False  # A tekken.json beside it would otherwise win.
    else:
        checkpoint.fetch(_TOKENIZER_FILES)
        if (checkpoint.folder / "tekken.json").exists() and not importlib.util.find_spec("mistral_common"):
            raise refusal(checkpoint, missing_extra("transformers", "its tekken.json"))
    with refusing(checkpoint, "its processor cannot be loaded"):
        loader: Any = transformers.AutoProcessor
        processor = loader.from_pretrained(checkpoint.folder, **keywords)
        tokenizer = getattr(processor, "tokenizer", processor)  # A model that takes only text has nothing else.
        if hasattr(tokenizer, "backend_tokenizer"):
            return PromptProcessor(processor, config, tokenizer)
        if (checkpoint.folder / "tekken.json").exists() and hasattr(processor, "feature_extractor"):
            return MessageProcessor(processor, config, checkpoint)
    raise refusal(
        checkpoint, f"its processor has no tokenizer of the tokenizers library, but {type(tokenizer).__name__}"
    )


def _check_aspect_ratio(modality: str, size: Size) -> None:
    most = MOST_ASPECT_RATIOS[modality]
    if max(size) > most * min(size):
        problem = f"the {modality} is {size.width}x{size.height}"
        raise RequestError(f"{problem}, and this model takes none that is over {most} times as long as it is wide")


def _plan(modality: str, options: FallbackOptions, **fields: Any) -> UnprocessedPlan:
    return UnprocessedPlan(type=modality, tokens=1, units=1, keywords=options.keywords, **fields)


def _spread(values: Sequence[Any], most: int) -> Sequence[Any]:
    """At most so many, evenly from the first to the last."""
    places = np.linspace(0, len(values) - 1, min(most, len(values))).round()
    return [values[int(place)] for place in places]
