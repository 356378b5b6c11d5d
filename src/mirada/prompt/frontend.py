"""All of a model that planning needs: no weights, and no torch."""

import contextlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError, SettingError
from mirada.families.gguf import open_checkpoint
from mirada.families.registry import family_of
from mirada.prompt.builder import PromptBuilder
from mirada.prompt.capacity import PromptCapacity
from mirada.prompt.embedding import EmbeddingBuilder
from mirada.prompt.media.cache import MediaCache
from mirada.prompt.text.reply_format import reply_format
from mirada.prompt.text.template import template_source
from mirada.prompt.text.token_kinds import TokenKinds, end_ids
from mirada.prompt.text.tokenizer import Tokenizer


class Frontend:
    def __init__(self, model: str, settings: Settings, cache: MediaCache | None = None, offline: bool = False) -> None:
        """With `offline`, the hub is not asked about a model that is in its cache."""
        self.checkpoint = open_checkpoint(model, settings.revision, settings.hf_overrides, settings.tokenizer, offline)
        self.family = family_of(self.checkpoint, settings.model_impl)
        self.layout = self.family.load_layout(self.checkpoint)
        runner = "pooling" if self.layout.embeds else "generate"
        if settings.runner not in ("auto", runner):
            raise SettingError(f"runner is {settings.runner}, but {self.checkpoint.name} runs only as {runner}")
        longest = self.layout.context_length
        self.context = settings.max_model_len or longest
        if self.context > longest:
            raise SettingError(f"max_model_len is {self.context}, but the model's context is {longest}")

        tokenizer_files = self.checkpoint.tokenizer_files(settings.tokenizer, offline)
        if not settings.tokenizer:
            tokenizer_files = self.layout.tokenizer_files or tokenizer_files
        template = _given_template(settings) or template_source(tokenizer_files) or template_source(self.checkpoint)
        kinds = self._token_kinds(settings)
        with _as_setting_error():
            self.tokenizer = Tokenizer(tokenizer_files, template, kinds)
            self.replies = reply_format(self.layout, self.tokenizer, settings)
            builder = EmbeddingBuilder if self.layout.embeds else PromptBuilder
            if self.layout.prompt_builder:
                builder = pkgutil.resolve_name(self.layout.prompt_builder)
            capacity = PromptCapacity(context=self.context, kv_cache=self.context)
            self.prompts = builder(self.layout, self.tokenizer, capacity, settings, cache)

    def _token_kinds(self, settings: Settings) -> TokenKinds:
        layout = self.layout
        chosen_replies = layout.replies.override(settings.tool_call_parser, settings.reasoning_parser)
        return TokenKinds(
            content={*layout.shown_tokens, *layout.replies.markers, *chosen_replies.markers},
            control={*layout.media_tokens, *layout.markers},
            end_ids=end_ids(self.checkpoint),
            others_are_content=not (layout.embeds or layout.speech),
        )


def _given_template(settings: Settings) -> str | None:
    if settings.chat_template is None or "{" in settings.chat_template:
        return settings.chat_template
    try:
        return Path(settings.chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SettingError(f"chat_template is neither a Jinja template nor a readable file: {error}") from None


@contextlib.contextmanager
def _as_setting_error() -> Iterator[None]:
    """For settings that a request may give too, and that are therefore checked as a request's are."""
    try:
        yield
    except RequestError as error:
        raise SettingError(str(error)) from None
