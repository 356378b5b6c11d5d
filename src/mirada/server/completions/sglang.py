"""From the body of SGLang's /generate to a job for each prompt."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.sampling import SamplingParams
from mirada.prompt.media.items import MediaInput
from mirada.prompt.media.options import present
from mirada.server.completions.jobs import PromptJob, listed_prompts
from mirada.server.errors import respelling
from mirada.server.service import RawPrompt
from mirada.server.wire.sglang import GenerateBody, GenerateSampling

_LONGEST_PATH = 4096

_BASE64 = re.compile(r"[A-Za-z0-9+/_=\s-]+")
_RENAMED = {"min_new_tokens": "min_tokens", "sampling_seed": "seed", "no_stop_trim": "include_stop_str_in_output"}
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}
_SPELLINGS = {ours: theirs for theirs, ours in _RENAMED.items()}
_SPELLINGS |= {f"structured_outputs.{ours}": theirs for theirs, ours in _CONSTRAINTS.items()}


@dataclass(frozen=True)
class GenerateJob(PromptJob):
    scored_from: int | None
    """The first token of the prompt whose logprob is reported."""
    place: str
    """Where its sampling parameters stand in the body."""

    def spellings(self) -> dict[str, str]:
        return {ours: f"{self.place}.{theirs}" for ours, theirs in _SPELLINGS.items()}


class GenerateBatch:
    def __init__(self, body: GenerateBody, default_id: str, enable_mm_embeds: bool) -> None:
        if body.text is None and body.input_ids is None:
            raise RequestError("text or input_ids is required", "text")
        self.field = "text" if body.input_ids is None else "input_ids"
        prompts, self._batched = listed_prompts(self.field, getattr(body, self.field))
        self._body = body
        self._count = len(prompts)
        self._default_id = default_id
        self._embeds = enable_mm_embeds
        # They are kept by their place in the body, so that what the prompts share is read once.
        self._items: dict[str, list[MediaInput]] = {}
        self._sampled: dict[str, tuple[SamplingParams, bool]] = {}
        self.all = [self._job(index, fields) for index, fields in enumerate(prompts)]
        self.n = self.all[0].params.n
        if any(job.params.n != self.n for job in self.all):
            raise RequestError("sampling_params must have the same n for every prompt", "sampling_params")
        check.that(len({job.id for job in self.all}) == self._count, "rid", "different for every prompt", body.rid)
        self.listed = self._batched or self.n > 1
        """Whether the reply is a list."""

    def _own(self, field: str, index: int, default: Any = None) -> tuple[str, Any]:
        """The place and the value of a field for one prompt."""
        value = getattr(self._body, field)
        if self._batched and isinstance(value, list) and value:
            if len(value) != self._count:
                raise RequestError(f"{field} has {len(value)} entries for {self._count} prompts", field)
            field = f"{field}[{index}]"
            value = value[index]
        return field, default if value is None else value

    def _own_scalar(self, field: str, index: int, default: Any) -> Any:
        name, value = self._own(field, index, default)
        check.that(not isinstance(value, list), name, "one value, or in a batch one for each prompt", value)
        return value

    def _job(self, index: int, fields: dict[str, Any]) -> GenerateJob:
        salt = self._own_scalar("cache_salt", index, "")
        fields |= {"cache_salt": salt or None} | self._body.given("mm_processor_kwargs", "media_io_kwargs")
        if self._body.use_audio_in_video:
            fields["mm_processor_kwargs"] = {"use_audio_in_video": True, **(self._body.mm_processor_kwargs or {})}
        media = []
        for modality in ("image", "video", "audio"):
            name, given = self._own(f"{modality}_data", index)
            if name not in self._items:
                self._items[name] = list(self._media(modality, name, given))
            media += self._items[name]
        name, given = self._own("sampling_params", index, {})
        if name not in self._sampled:
            self._sampled[name] = _sampling(name, given)
        params, scores_only = self._sampled[name]
        logprobs, start = self._logprobs(index)
        params = copy.copy(params)  # `clone` would check long lists again for each prompt.
        params.logprobs = logprobs
        params.prompt_logprobs = None if start is None else logprobs
        priority = -(self._body.priority or 0)
        return GenerateJob(self._id(index), RawPrompt(fields, media), params, priority, scores_only, start, name)

    def _logprobs(self, index: int) -> tuple[int | None, int | None]:
        """How many of the likeliest tokens to report, and the first token of the prompt that is scored."""
        wanted = self._own_scalar("return_logprob", index, False)
        count = self._own_scalar("top_logprobs_num", index, 0)
        start = self._own_scalar("logprob_start_len", index, -1)
        if not wanted:
            return None, None
        return count, None if start == -1 else start

    def _id(self, index: int) -> str:
        rid: str = self._own_scalar("rid", index, "")
        has_own_rid = rid and isinstance(self._body.rid, list)
        if self._batched and not has_own_rid:
            return f"{rid or self._default_id}_{index}"
        return rid or self._default_id

    def _media(self, modality: str, name: str, given: Any) -> Iterator[MediaInput]:
        if isinstance(given, list):
            for index, item in enumerate(given):
                yield from self._media(modality, f"{name}[{index}]", item)
        elif isinstance(given, dict) and "url" in given:
            options = present(name, given)
            url = options.pop("url", None)
            options.pop("content_hash", None)
            check.string(f"{name}.url", url)
            options |= present(f"{name}.preprocess_kwargs", options.pop("preprocess_kwargs", None))
            yield MediaInput(modality, _source(url), name, options)
        elif isinstance(given, dict):
            if not self._embeds:
                needs = "processed pixels and embeddings need a server with enable_mm_embeds (--enable-mm-embeds)"
                raise RequestError(f"{name} has no url, and {needs}", name)
            yield MediaInput(modality, given, name)
        elif given is not None:
            check.that(isinstance(given, str), name, "a URL, base64, or a dict with a url", given)
            yield MediaInput(modality, _source(given), name)


def _source(text: str) -> str:
    """Bare base64 becomes a data URL. That of a JPEG or an MP3 begins with a slash, as a path does."""
    like_path = text.startswith("/") and not text.startswith(("/9j/", "//", "/+M")) and len(text) <= _LONGEST_PATH
    return f"data:;base64,{text}" if not like_path and _BASE64.fullmatch(text[:_LONGEST_PATH]) else text


def _sampling(name: str, given: Any) -> tuple[SamplingParams, bool]:
    """Returns the parameters, and whether no answer is wanted. As in SGLang, the checkpoint's defaults do not apply."""
    check.that(isinstance(given, dict), name, "a dict", given)
    try:
        fields = GenerateSampling.read(given).given(*GenerateSampling.model_fields)
        most = fields.pop("max_new_tokens", None if "max_new_tokens" in given else 128)
        check.integer("min_new_tokens", fields.get("min_new_tokens", 0), 0, 2**31 if most is None else most)
        shapes = {ours: fields.pop(theirs, "") for theirs, ours in _CONSTRAINTS.items()}
        shapes = {kind: shape for kind, shape in shapes.items() if shape != ""}
        if len(shapes) > 1:
            raise RequestError("only one of json_schema, regex and ebnf may be given")
        fields = {_RENAMED.get(field, field): value for field, value in fields.items()}
        with respelling(_SPELLINGS):
            params = SamplingParams(**fields, max_tokens=1 if most == 0 else most, structured_outputs=shapes or None)
        return params, most == 0
    except RequestError as error:
        raise RequestError(f"{name}: {error}", f"{name}.{error.field}" if error.field else name) from None
