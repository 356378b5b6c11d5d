"""The reference's processor: from a case to the tensors that its model takes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
from mirada.core.media import MediaPlan, Pixels
from mirada.families.base import VideoAsImages
from mirada.families.parts.video.frames import FrameOptions
from mirada.families.registry import family_of
from mirada.verify import makers
from mirada.verify.cases import WITH_SOUND, Case, Messages, VideoClip

_PIXELS = "pixel_values"
_DRAW = "draw_on_frames"
# The engine fetches these only on demand.
_FILES = ["vocab.json", "merges.txt", "added_tokens.json", "*.model", "*.ttf"]


class Processor:
    """Images go through its Pillow resizer, whose pixels are Mirada's. For videos it has only torchvision's, which
    rounds otherwise: the model gets frames that Pillow has resized, and the two resizers are compared apart."""

    def __init__(self, checkpoint: Checkpoint, options: Mapping[str, Any] | None = None) -> None:
        """`options` are the engine's mm_processor_kwargs."""
        with contextlib.suppress(CheckpointError):  # Without the hub, the cache may have all that is read.
            checkpoint.fetch(_FILES)
        self.processor = _load(checkpoint)
        # The template of PaddleOCR-VL's first release drops content that is a plain string.
        self._needs_parts = checkpoint.config.get("model_type") == "paddleocr_vl"
        self._options = options or {}
        self._video: Any = getattr(self.processor, "video_processor", None)
        # Such a processor paints before it resizes, so here that is a step of its own.
        self._paints = self._options.get(_DRAW, getattr(self._video, _DRAW, False))
        if self._video and hasattr(self._video, _DRAW):
            self._video.draw_on_frames = False
        self._hears_video = hasattr(self.processor, "load_audio_from_video")
        layout = family_of(checkpoint).load_layout(checkpoint)
        self.as_images: VideoAsImages | None = layout.video_as_images
        self._cross_attends = layout.cross_attends

    def takes(self, case: Case) -> bool:
        if case.has_sound_in_video:
            return self._hears_video
        return "video" not in case.modalities or bool(self.as_images or self._video)

    def inputs(self, case: Case, plans: Sequence[MediaPlan] = ()) -> dict[str, Any]:
        """`plans` are Mirada's, and give the size of a video's frames."""
        if self._cross_attends:
            samples, rate = case.media[0]["audio"]
            features = self.processor.feature_extractor(samples, sampling_rate=rate, return_tensors="pt")
            return {**features, **self.processor.tokenizer(case.text, add_special_tokens=False, return_tensors="pt")}
        options = self._options_of(case)
        clips = list(_clips(case, plans))
        video_plans = (plan for _, plan in clips)
        messages = [self._message(message, video_plans) for message in case.messages]
        if clips and self.as_images:
            options |= self.as_images.options
        elif clips:
            metadata = [clip.described() for clip, _ in clips]
            options["videos_kwargs"] = {"video_metadata": metadata, "do_resize": False}
            options["do_sample_frames"] = False
            if self._hears_video:  # Such a processor does not read the rate from the metadata.
                options["videos_kwargs"]["fps"] = metadata[0]["fps"]
        if case.has_sound_in_video:
            return self._with_sound_in_video(case, messages, options)
        given = {"processor_kwargs": options} if case.media else {}
        inputs = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **given
        )
        if clips and "image" in case.modalities and self._video and _PIXELS in self._video.model_input_names:
            return {**inputs, **self._tiles_in_order(messages, self._options_of(case))}
        return dict(inputs)

    def _tiles_in_order(self, messages: Messages, options: Mapping[str, Any]) -> dict[str, Tensor]:
        """Where frames and images have the same name, the processor loses the images. The model takes both."""
        processed = []
        for part in Case(messages).media:
            if part["type"] == "video":
                processed.append(self._video([part["video"]], do_resize=False, return_tensors="pt"))
            else:
                processed.append(self.processor.image_processor([part["image"]], return_tensors="pt", **options))
        return {name: torch.cat([item[name] for item in processed], dim=1) for name in self._video.model_input_names}

    def _with_sound_in_video(self, case: Case, messages: Messages, options: dict[str, Any]) -> dict[str, Any]:
        """The case has one clip. The reference's own way, through its chat template, needs a file and a decoder."""
        [part] = case.media
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        frames = [shown["video"] for shown in messages[-1]["content"] if "video" in shown]
        sound = {"audio": [part["audio"].samples], "load_audio_from_video": True, "audio_from_video_indices": [0]}
        return {**self.processor(text=[text], videos=frames, return_tensors="pt", **sound, **options), WITH_SOUND: True}

    def resizing_errors(self, case: Case, plans: Sequence[MediaPlan]) -> Iterator[Tensor | None]:
        """For each video, how far the two resizers are apart, in levels of a byte. None if they differ in size.

        Nothing if there is an option that the reference's video processor does not know.
        """
        options = self._options_of(case)
        if self.as_images or not self._video or options.keys() - self._video.valid_kwargs.__annotations__.keys():
            return
        options |= {"do_sample_frames": False, "do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
        if bounds := getattr(self.processor, "videos_kwargs", {}).get("size"):
            options.setdefault("size", bounds)  # The processor's size wins over the saved one.
        for clip, plan in _clips(case, plans):
            theirs = self._video([self._painted(clip)], **options)
            ours = self._video([self._resized(clip, plan)], **options | {"do_resize": False})
            pixels, *grids = self._video.model_input_names
            same = ours[pixels].shape == theirs[pixels].shape and all(ours[name].equal(theirs[name]) for name in grids)
            yield (ours[pixels].float() - theirs[pixels].float()).abs() if same else None

    def _options_of(self, case: Case) -> dict[str, Any]:
        given = {**self._options, **case.options}
        ours = (*FrameOptions.NAMES, WITH_SOUND, "load_audio_from_video", _DRAW)
        return {name: value for name, value in given.items() if name not in ours and value is not None}

    def _message(self, message: dict[str, Any], plans: Iterator[MediaPlan]) -> dict[str, Any]:
        """The message as the reference takes it. `plans` are those of the videos that are still to come."""
        if self._needs_parts and isinstance(message["content"], str):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        if not isinstance(message["content"], list):
            return message
        return message | {"content": [new for part in message["content"] for new in self._parts(part, plans)]}

    def _parts(self, part: dict[str, Any], plans: Iterator[MediaPlan]) -> Iterator[dict[str, Any]]:
        if part["type"] == "audio":
            yield {"type": "audio", "audio": part["audio"].samples}
        elif part["type"] != "video":
            yield part
        elif self.as_images:
            frames, metadata = part["video"]
            for frame, index in zip(frames, metadata["frames_indices"], strict=True):
                yield {"type": "text", "text": self.as_images.label(index / metadata["fps"])}
                yield {"type": "image", "image": Image.fromarray(frame)}
        else:
            yield {"type": "video", "video": self._resized(part["video"], next(plans))}

    def _resized(self, clip: VideoClip, plan: MediaPlan) -> Pixels:
        resample = self.processor.video_processor.resample
        frames = [Image.fromarray(frame) for frame in self._painted(clip)]
        for size in plan.resizes:
            frames = [frame.resize(size, resample) for frame in frames]
        return np.stack([np.asarray(frame) for frame in frames])

    def _painted(self, clip: VideoClip) -> Pixels:
        if not self._paints:
            return clip.frames
        metadata = transformers.video_utils.VideoMetadata(**clip.described())
        [frames] = self.processor.video_processor._prepare_input_videos([clip.frames], video_metadata=[metadata])
        return np.ascontiguousarray(frames[: len(clip.frames)].permute(0, 2, 3, 1))


def _load(checkpoint: Checkpoint) -> Any:
    """Of a text model, the tokenizer. Unless told, transformers would offer to run a checkpoint's own code."""
    library: Any = transformers
    if checkpoint.config.get("model_type") == "paddleocr_vl":
        return _load_paddleocr(checkpoint.folder)
    if makers.is_makers_asr(checkpoint):
        return makers.converted_processor(checkpoint)
    processor = library.AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if hasattr(processor, "image_processor"):
        processor.image_processor = pillow_image_processor(checkpoint.folder)
    return processor


def _load_paddleocr(folder: Path) -> Any:
    """The first release names SigLIP's image processor and no image token, so the parts are put together here."""
    library: Any = transformers
    roles = {"image_token": "<|IMAGE_PLACEHOLDER|>"}
    tokenizer = library.AutoTokenizer.from_pretrained(folder, extra_special_tokens=roles, trust_remote_code=False)
    # That release's template writes the markers around an image only while the name `image_token` is not defined.
    template = tokenizer.chat_template.replace("not image_token is defined", "true")
    images = library.PaddleOCRVLImageProcessorPil.from_pretrained(folder)
    return library.PaddleOCRVLProcessor(images, tokenizer, chat_template=template)


def pillow_image_processor(folder: Path) -> Any:
    """Gemma 4's 12B has only torchvision's, so it borrows the resizing of the other sizes, whose rule is the same."""
    library: Any = transformers
    processor = library.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    if type(processor).__name__ == "Gemma4UnifiedImageProcessor":
        with_pillow = library.Gemma4ImageProcessorPil().aspect_ratio_preserving_resize

        def resize(image: Tensor, **options: Any) -> Tensor:
            return torch.from_numpy(with_pillow(image.numpy(), **options))

        processor.aspect_ratio_preserving_resize = resize
    return processor


def _clips(case: Case, plans: Sequence[MediaPlan]) -> Iterator[tuple[VideoClip, MediaPlan]]:
    clips = (part["video"] for part in case.media if part["type"] == "video")
    return zip(clips, (plan for plan in plans if plan.type == "video"), strict=True)
