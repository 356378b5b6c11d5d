"""A request's media items: opened, planned with their options, and in the end decoded into units."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import MediaPlan, Unit
from mirada.families.base import Layout
from mirada.families.frames import FrameOptions
from mirada.media.image import ImageItem, Picture
from mirada.media.video import ProbeChanged, is_jpeg_frames, open_video, timed_jpeg_frames


@dataclass(frozen=True)
class MediaInput:
    modality: str
    data: Any
    name: str
    """Where the user put it, for messages."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Processor options for this item alone."""


def present(name: str, values: Any) -> dict[str, Any]:
    """Null means absent."""
    check.that(values is None or isinstance(values, Mapping), name, "a dict", values)
    return {key: value for key, value in (values or {}).items() if value is not None}


def with_options(layout: Layout, options: Any, mm_processor_kwargs: Any, media_io_kwargs: Any) -> Any:
    """`options` with those of the engine, or of a request, laid over them."""
    reading = present("media_io_kwargs", media_io_kwargs)
    check.names("key of media_io_kwargs", reading, ["video"])
    frames = present("media_io_kwargs.video", reading.get("video"))
    check.names("key of media_io_kwargs.video", frames, FrameOptions.NAMES)
    for name in ("fps", "num_frames"):
        if isinstance(frames.get(name), int | float) and frames[name] == -1:
            del frames[name]  # vLLM's way to leave the choice to the processor
    if "fps" in frames and "num_frames" in frames:  # in vLLM's reader, the smaller count wins
        frames["max_frames"] = frames.pop("num_frames")
    if "video" in layout.placeholders:
        options = layout.override(options, frames)
    return layout.override(options, present("mm_processor_kwargs", mm_processor_kwargs))


class Item:
    def __init__(self, given: MediaInput, layout: Layout, options: Any) -> None:
        self._name, self._layout = given.name, layout
        with self._naming():
            data, own = given.data, dict(given.options)
            if given.modality == "video" and is_jpeg_frames(data):
                data = timed_jpeg_frames(data, own.pop("fps", None))
            check.choice("detail", detail := own.pop("detail", "auto"), ("auto", "low", "high"))
            self._options = layout.override(layout.low_detail(options) if detail == "low" else options, own)
            self._source = open_video(data) if given.modality == "video" else ImageItem(data)
            self.plan = self._plan()
        self._units: list[Unit] | None = None

    def decode(self, salt: str | None) -> list[Unit]:
        """Raises `ProbeChanged`, with a corrected plan in place, if the file is not what it seemed."""
        if self._units is None:
            with self._naming():
                try:
                    units = self._layout.units(self._pictures(), self.plan)
                    self._units = [dataclasses.replace(unit, salt=salt) for unit in units]
                except ProbeChanged:
                    self.plan = self._plan()
                    raise
            for unit in self._units:
                _ = unit.key  # hashed here, not in the step loop
        return self._units

    def _pictures(self) -> Iterable[Picture]:
        if isinstance(self._source, ImageItem):
            return [self._source.decode()]
        return self._source.frames(self.plan.timestamps or ())

    def _plan(self) -> MediaPlan:
        if isinstance(self._source, ImageItem):
            return self._layout.plan_image(self._source.probe, self._options)
        return self._layout.plan_video(self._source.probe, self._options)

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise RequestError(f"{self._name}: {error}", self._name) from None
