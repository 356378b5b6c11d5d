"""From a chat to the text of its prompt. No text of a message is left out, and none becomes a special token."""

import bisect
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mirada.core.errors import RequestError
from mirada.families.base import Layout
from mirada.output.replies import ReplyFormat
from mirada.output.replies.calls import Tool
from mirada.prompt.inputs import Chat
from mirada.prompt.media.items import MediaInput
from mirada.prompt.media.options import present
from mirada.prompt.messages import MessageReader
from mirada.prompt.text.escaping import Escaper
from mirada.prompt.text.losses import needed_rewrites
from mirada.prompt.text.rewriting import MessageContent, Rewrite, rewrite_for_template
from mirada.prompt.text.template import ChatTemplate, Message
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.prompt.text.tools import checked_tools

_THINKING = "enable_thinking"
_EFFORT = "reasoning_effort"


class ChatRenderer:
    def __init__(self, layout: Layout, tokenizer: Tokenizer, replies: ReplyFormat) -> None:
        self._layout = layout
        self._tokenizer = tokenizer
        self._replies = replies
        self.reader = functools.lru_cache(8)(self._reader)
        """The `MessageReader` that escapes the tokens of a template."""

    def render(self, chat: Chat, copies: Mapping[str, int]) -> tuple[str, list[MediaInput]]:
        """The text and the media. A part that is named in `copies` gets so many placeholders."""
        template = self._tokenizer.template(chat.chat_template)
        reader = self.reader(template)
        plain = reader.as_plain_text
        tools = [plain(tool, f"tools[{index}]") for index, tool in enumerate(checked_tools(chat.tools))]
        messages, media = reader.take_apart(chat.messages, copies)
        variables = plain(present("chat_template_kwargs", chat.chat_template_kwargs), "chat_template_kwargs")
        self._check_thinking(template, variables)
        write = functools.partial(self._write, template, dataclasses.replace(chat, chat_template_kwargs=variables))
        rewrites = needed_rewrites(messages, tools, write) if template.reads_messages else frozenset()

        def attempt(count: int) -> str | RequestError:
            """The text of the first `count` messages, or why there is none."""
            try:
                text = write(messages[:count], tools, rewrites)
                self._check_placeholders(text, messages[:count])
            except RequestError as error:
                return error
            return text

        outcome = attempt(len(messages))
        if isinstance(outcome, str):
            return outcome, media
        if outcome.field != "messages":
            raise outcome

        def fails_alike(count: int) -> bool:
            return repr(attempt(count)) == repr(outcome)

        # The message at fault is the one with which the conversation starts to fail in this way.
        index = bisect.bisect_left(range(1, len(messages)), True, key=fails_alike)
        raise RequestError(f"messages[{index}]: {outcome}", f"messages[{index}]")

    def _check_thinking(self, template: ChatTemplate, variables: Mapping[str, Any]) -> None:
        """Refuses thinking where the family has none, and an effort that the template does not know."""
        can_think = self._layout.replies.thinking or self._replies.thinking or template.writes(_THINKING)
        if variables.get(_THINKING) and not can_think:
            field = _EFFORT if _EFFORT in variables else f"chat_template_kwargs.{_THINKING}"
            raise RequestError(f"{field} asks for thinking, but this model does not think", field)
        if _EFFORT in variables and (objection := template.objection_to(_EFFORT, variables)):
            raise RequestError(f"{_EFFORT} is refused by the chat template: {objection}", _EFFORT)

    def _reader(self, template: ChatTemplate | None) -> MessageReader:
        layout = self._layout
        reserved = {*layout.placeholders.values(), *layout.media_tokens, *layout.markers}
        reserved |= self._tokenizer.control_tokens(template) - {*layout.shown_tokens}
        # A model that is not known to think may still have the markers, and its template may look for them.
        replies = dataclasses.replace(self._replies, thinking=self._replies.thinking or layout.replies.thinking)
        reserved |= {marker for marker in replies.markers if template and template.writes(marker)}
        return MessageReader(layout, Escaper(reserved, replies))

    def _write(
        self,
        template: ChatTemplate,
        chat: Chat,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        rewrites: frozenset[Rewrite],
    ) -> str:
        variables: dict[str, Any] = dict(chat.chat_template_kwargs or {})
        if tools and template.takes_tools and Rewrite.TOOLS_AS_TEXT not in rewrites:
            variables["tools"] = tools
            tools = []
        rewritten = rewrite_for_template(messages, tools, template, self._replies.tools, rewrites)
        flat = Rewrite.PARTS_AS_TEXT in rewrites or not template.takes_parts
        turns = [{**message, "content": self._content(message["content"], template, flat)} for message in rewritten]
        return template.render(turns, chat.add_generation_prompt, chat.continue_final_message, variables)

    def _content(self, content: MessageContent, template: ChatTemplate, flat: bool) -> MessageContent:
        """In the form that the template takes. With `flat`, the parts become one string with placeholders."""
        if flat and not isinstance(content, str):
            placeholder_of_type = {
                self._layout.template_part(modality)["type"]: placeholder
                for modality, placeholder in self._layout.placeholders.items()
            }
            texts = [part["text"] if "text" in part else placeholder_of_type[part["type"]] for part in content]
            content = "\n".join(texts)
        if isinstance(content, str) and template.takes_parts and not template.takes_strings:
            return [{"type": "text", "text": content}]
        return content

    def _check_placeholders(self, text: str, messages: Sequence[Message]) -> None:
        parts = []
        for message in messages:
            if not isinstance(message["content"], str):
                parts += message["content"]
        for modality, placeholder in self._layout.placeholders.items():
            if text.count(placeholder) < parts.count(self._layout.template_part(modality)):
                raise RequestError(f"the chat template has no place for the {modality} in such a message", "messages")
