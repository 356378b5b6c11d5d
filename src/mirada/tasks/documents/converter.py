"""Turns pages into blocks, with a request to the engine for each."""

import asyncio
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from PIL.Image import Resampling

from mirada.core.answer_length import LOOP, with_length
from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import Size
from mirada.core.outputs import CompletionOutput
from mirada.core.sampling import SamplingParams
from mirada.core.utils.machine import return_freed_memory
from mirada.engine.engine import Engine
from mirada.engine.generation import GenerateTask
from mirada.engine.pools import decoding_threads
from mirada.media.document.item import DEFAULT_DPI, MAX_DPI, Document
from mirada.media.image.item import Picture
from mirada.output.detokenizer import Detokenizer
from mirada.output.replies import Content
from mirada.prompt.inputs import Chat
from mirada.tasks.async_request import AsyncRequest
from mirada.tasks.documents import doctags
from mirada.tasks.documents.orientation import Orientations, guess_orientations, is_blank
from mirada.tasks.documents.records import ConvertedPage
from mirada.tasks.documents.written_markdown import read_markdown

CPU_PAGES_AT_ONCE = 16
"""More would be no faster on a CPU, and each holds its pixels and its share of the KV cache."""
PAGES_BETWEEN_RELEASES = 32
SURE_LOGPROB = -0.07
"""The mean for a token. A clean page that is upright gets about -0.03, and then no other way up is tried."""
DOUBTFUL_LOGPROB = -0.2
"""A model that invents its text is less sure than this."""
LEAST_SHARE_READ = 0.5
LEAST_LETTERS = 200


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    prompt: str | None = None
    dpi: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        check.that(isinstance(self.prompt, str | None), "prompt", "a string", self.prompt)
        if self.dpi is not None:
            check.integer("dpi", self.dpi, 1, MAX_DPI)
        SamplingParams(max_tokens=self.max_tokens)


class _DrawnPage(NamedTuple):
    picture: Picture | None
    """None if it is blank."""
    text_layer: str
    orientations: Orientations
    warnings: list[str]


class _Reading(NamedTuple):
    page: ConvertedPage
    text_layer: str
    orientations: Orientations
    sureness: float
    """The mean logprob of its tokens, where the page's orientation is in doubt. It is -inf for a bad reading."""
    is_blank: bool = False


class PageConverter:
    """Use it from one event loop."""

    def __init__(self, engine: Engine, options: ConversionOptions) -> None:
        layout = engine.layout
        if layout.embeds or "image" not in layout.placeholders:
            raise RequestError(f"{engine.checkpoint.name} cannot convert documents: it writes no text about pictures")
        self._engine = engine
        self._dpi = options.dpi or DEFAULT_DPI
        # Models that write DocTags share their family with others, so only the vocabulary tells them apart.
        self._writes_doctags = engine.tokenizer.convert_tokens_to_ids(doctags.OPENING) is not None
        self._prompt = options.prompt or (doctags.PROMPT if self._writes_doctags else layout.document_prompt)
        self._params = SamplingParams(temperature=0, **with_length({"max_tokens": options.max_tokens}))
        self._drawing = asyncio.Semaphore(decoding_threads())
        self._begun = itertools.count(1)
        self.pages_at_once = engine.max_running if engine.on_gpu else CPU_PAGES_AT_ONCE * len(engine.loops)

    async def convert(self, document: Document, number: int) -> ConvertedPage:
        """A fault of the page is in its `error`, and is not raised."""
        # No page is seen twice, so a long document would fill the engine's caches for nothing.
        if next(self._begun) % PAGES_BETWEEN_RELEASES == 0 and not self._engine.on_gpu:
            await asyncio.to_thread(self._engine.release_caches)
        try:
            readings = [await self._read(document, number)]
            for rotation in readings[0].orientations.rotations[1:]:
                if readings[-1].sureness > SURE_LOGPROB:
                    break
                readings.append(await self._read(document, number, rotation))
        except RequestError as error:
            return ConvertedPage(number, error=str(error))
        best = max(readings, key=lambda reading: (reading.sureness, reading.page.rotation == 0))
        if len(readings) > 1 and best.sureness <= DOUBTFUL_LOGPROB:
            best.page.warnings.append("it is not clear which way is up, so the text may be wrong")
        # A text layer may lie, so it has no say in which reading is kept.
        if not best.is_blank:
            _compare_with_text_layer(best.page, best.text_layer, best.orientations.characters)
        best.page.document_warnings = list(document.probe().warnings)
        return best.page

    async def _read(self, document: Document, number: int, rotation: int | None = None) -> _Reading:
        """Without a rotation it takes the likeliest."""
        async with self._drawing:  # A scan at its full size is large, so few are held at once.
            drawing = self._engine.run_in_pool(lambda: self._draw(document, number, rotation))
            picture, text_layer, orientations, warnings = await asyncio.wrap_future(drawing)
            page = ConvertedPage(number, rotation=orientations.rotations[0] if rotation is None else rotation)
            page.warnings = warnings
            if picture is None:
                return _Reading(page, text_layer, orientations, 0.0, is_blank=True)
            in_doubt = len(orientations.rotations) > 1
            params = self._params.clone(prediction=text_layer or None, logprobs=0 if in_doubt else None)
            request = AsyncRequest(self._engine, GenerateTask(self._engine, params))
            content = [{"type": "image", "image": picture}, {"type": "text", "text": self._prompt}]
            try:
                await request.start(Chat(messages=[{"role": "user", "content": content}]))
            except BaseException:
                request.abort()
                raise
            del picture, content, drawing
        with request:
            output = await request.outputs.take()
        answer = output.outputs[0]
        page.warnings += [warning for media in output.media for warning in media.get("warnings", ())]
        self._fill(page, answer, output.prompt or "")
        if page.error or _letters_read(page) < LEAST_SHARE_READ * orientations.characters:
            return _Reading(page, text_layer, orientations, -math.inf)
        sureness = (answer.cumulative_logprob or 0.0) / max(1, len(answer.token_ids))
        return _Reading(page, text_layer, orientations, sureness)

    def _draw(self, document: Document, number: int, rotation: int | None) -> _DrawnPage:
        if not self._engine.on_gpu:
            return_freed_memory()  # The gaps that earlier pages have left would add up to hundreds of megabytes.
        probe = document.probe()
        warnings = list(probe.pages[number - 1].warnings)
        width, height = probe.size(number, self._dpi)
        self._engine.settings.limits.check("pixels", width * height, f"it is {width}x{height}")
        picture = document.draw(probe, number, self._dpi, warnings.append)
        if is_blank(picture):
            return _DrawnPage(None, "", Orientations((0,)), warnings)
        text_layer = document.text_layer(number)
        orientations = guess_orientations(picture)
        picture = picture.rotate(orientations.rotations[0] if rotation is None else rotation, expand=True)
        size = self._engine.layout.page_size(Size(*picture.size))
        return _DrawnPage(picture.resize(size, Resampling.LANCZOS), text_layer, orientations, warnings)

    def _fill(self, page: ConvertedPage, answer: CompletionOutput, prompt: str) -> None:
        text = answer.text
        if answer.finish_reason == "repetition":
            page.error = "the model kept repeating itself"
            text = Detokenizer(self._engine.tokenizer, skip_special_tokens=True).add_all(
                _without_repeats(answer.token_ids)
            )
        elif answer.finish_reason == "length":
            count = len(answer.token_ids)
            limit = "max_tokens" if count == self._params.max_tokens else "the end of the context"
            page.error = f"the answer was cut at {count} tokens, by {limit}"
        elif answer.finish_reason != "stop":
            page.error = f"the answer was broken off: {answer.stop_reason or answer.finish_reason}"
        reader = self._engine.replies.reader(prompt, ())
        pieces = [*reader.feed(text), *reader.finish()]
        page.answer = "".join(piece.text for piece in pieces if isinstance(piece, Content))
        if self._writes_doctags:
            page.blocks, warnings = doctags.read_doctags(page.answer)
            page.warnings += warnings
        else:
            page.blocks = read_markdown(page.answer)


def _without_repeats(token_ids: list[int]) -> list[int]:
    """Of the pattern that the answer ends in, it keeps one copy."""
    least_repeated = LOOP["min_pattern_size"] * (LOOP["min_count"] - 1)
    for period in range(1, min(LOOP["max_pattern_size"], len(token_ids) // 2) + 1):
        end = len(token_ids)
        while end > period and token_ids[end - 1] == token_ids[end - 1 - period]:
            end -= 1
        if len(token_ids) - end >= least_repeated:
            return token_ids[:end]
    return token_ids


def _compare_with_text_layer(page: ConvertedPage, text_layer: str, drawn_characters: int) -> None:
    """A model may skip much of a page and end as if all were well. A text layer may also hold what is not shown."""
    if page.error:
        return
    expected = sum(map(str.isalnum, text_layer))
    read = _letters_read(page)
    if expected >= LEAST_LETTERS and read < LEAST_SHARE_READ * expected:
        shortfall = f"the model wrote {read} letters, and the PDF's own text has {expected}"
        if read >= LEAST_SHARE_READ * drawn_characters or any(block.type == "picture" for block in page.blocks):
            page.warnings.append(f"{shortfall}; the others may be hidden, or in its pictures")
        else:
            page.error = shortfall
    elif not page.blocks:
        page.warnings.append("it is not blank, but the model read nothing on it")


def _letters_read(page: ConvertedPage) -> int:
    return sum(sum(map(str.isalnum, part.text)) for block in page.blocks for part in block.cells or [block])
