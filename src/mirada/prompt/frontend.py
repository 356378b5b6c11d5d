"""All of a model that planning needs: no weights, and no torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import RequestError, SettingError
from mirada.core.settings import Settings
from mirada.families.registry import family_of
from mirada.prompt.builder import PromptBuilder
from mirada.prompt.cache import MediaCache
from mirada.prompt.draft import Room
from mirada.prompt.embedding import EmbeddingBuilder
from mirada.prompt.reply_format import reply_format
from mirada.prompt.template import template_source
from mirada.prompt.token_kinds import TokenKinds, end_ids
from mirada.prompt.tokenizer import Tokenizer


class Frontend:
    def __init__(self, model: str, settings: Settings, cache: MediaCache | None = None, offline: bool = False) -> None:
        """With `offline`, the hub is not asked about a model that is in its cache."""
        self.checkpoint = Checkpoint(model, settings.revision, settings.hf_overrides, offline)
        self.family = family_of(self.checkpoint)
        self.layout = self.family.load_layout(self.checkpoint)
        if settings.runner not in ("auto", own := "pooling" if self.layout.embeds else "generate"):
            raise SettingError(f"runner is {settings.runner}, but {self.checkpoint.name} runs only as {own}")
        self.context = settings.max_model_len or self.layout.context_length
        if self.context > (most := self.layout.context_length):
            raise SettingError(f"max_model_len is {self.context}, but the model's context is {most}")
        source = Checkpoint(settings.tokenizer, offline=offline) if settings.tokenizer else self.checkpoint
        template = _given_template(settings) or template_source(source) or template_source(self.checkpoint)
        replies = self.layout.replies.override(settings.tool_call_parser, settings.reasoning_parser)
        kinds = TokenKinds(
            content={*self.layout.shown_tokens, *self.layout.replies.markers, *replies.markers},
            control={*self.layout.media_tokens, *self.layout.markers},
            end_ids=end_ids(self.checkpoint),
            others_are_content=not (self.layout.embeds or self.layout.speech),
        )
        with _as_setting_error():
            self.tokenizer = Tokenizer(source, template, kinds)
            self.replies = reply_format(self.layout, self.tokenizer, settings)
            builder = EmbeddingBuilder if self.layout.embeds else PromptBuilder
            self.prompts = builder(self.layout, self.tokenizer, Room(self.context, self.context), settings, cache)


def _given_template(settings: Settings) -> str | None:
    if settings.chat_template is None or "{" in settings.chat_template:
        return settings.chat_template
    try:
        return Path(settings.chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SettingError(f"chat_template is neither a Jinja template nor a readable file: {error}") from None


@contextlib.contextmanager
def _as_setting_error() -> Iterator[None]:
    """For values that a request may give too, and that share its checks."""
    try:
        yield
    except RequestError as error:
        raise SettingError(str(error)) from None
