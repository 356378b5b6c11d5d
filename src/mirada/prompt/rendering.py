"""From a chat to the text of its prompt, in which all of every message stands, and stands as text."""

import bisect
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mirada.core.errors import RequestError
from mirada.families.base import Layout
from mirada.families.replies import ReplyFormat
from mirada.families.replies.calls import Tool
from mirada.prompt.escaping import Escaper
from mirada.prompt.fitting import Content, Rewrite, fit_to_template
from mirada.prompt.inputs import Chat
from mirada.prompt.items import MediaInput
from mirada.prompt.losses import needed_rewrites
from mirada.prompt.messages import MessageReader
from mirada.prompt.options import present
from mirada.prompt.template import ChatTemplate, Message
from mirada.prompt.tokenizer import Tokenizer
from mirada.prompt.tools import checked_tools


class ChatRenderer:
    def __init__(self, layout: Layout, tokenizer: Tokenizer, replies: ReplyFormat) -> None:
        self._layout = layout
        self._tokenizer = tokenizer
        self._replies = replies
        self.reader = functools.lru_cache(8)(self._reader)

    def render(self, chat: Chat, copies: Mapping[str, int]) -> tuple[str, list[MediaInput]]:
        """A part that is named in `copies` has so many places."""
        template = self._tokenizer.template(chat.chat_template)
        reader = self.reader(template)
        plain = reader.as_plain_text
        tools = [plain(tool, f"tools[{index}]") for index, tool in enumerate(checked_tools(chat.tools))]
        messages, media = reader.take_apart(chat.messages, copies)
        variables = plain(present("chat_template_kwargs", chat.chat_template_kwargs), "chat_template_kwargs")
        write = functools.partial(self._write, template, dataclasses.replace(chat, chat_template_kwargs=variables))
        rewrites = needed_rewrites(messages, tools, write) if template.reads_messages else frozenset()

        def attempt(count: int) -> str | RequestError:
            """The text of so many messages."""
            try:
                text = write(messages[:count], tools, rewrites)
                self._check_places(text, messages[:count])
            except RequestError as error:
                return error
            return text

        text = attempt(len(messages))
        if isinstance(text, str):
            return text, media
        if text.field != "messages":
            raise text
        # The message at fault is the one with which the conversation starts to fail in this way.
        index = bisect.bisect_left(range(1, len(messages)), True, key=lambda count: repr(attempt(count)) == repr(text))
        raise RequestError(f"messages[{index}]: {text}", f"messages[{index}]")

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
        fitted = fit_to_template(messages, tools, template, self._replies.tools, rewrites)
        flat = Rewrite.PARTS_AS_TEXT in rewrites or not template.takes_parts
        turns = [{**message, "content": self._content(message["content"], template, flat)} for message in fitted]
        return template.render(turns, chat.add_generation_prompt, chat.continue_final_message, variables)

    def _content(self, content: Content, template: ChatTemplate, flat: bool) -> Content:
        """In the form that the template takes."""
        if flat and not isinstance(content, str):
            places = {
                self._layout.template_part(kind)["type"]: text for kind, text in self._layout.placeholders.items()
            }
            content = "\n".join(part["text"] if "text" in part else places[part["type"]] for part in content)
        if isinstance(content, str) and template.takes_parts and not template.takes_strings:
            return [{"type": "text", "text": content}]
        return content

    def _check_places(self, text: str, messages: Sequence[Message]) -> None:
        parts = [part for one in messages if not isinstance(one["content"], str) for part in one["content"]]
        for modality, placeholder in self._layout.placeholders.items():
            if text.count(placeholder) < parts.count(self._layout.template_part(modality)):
                raise RequestError(f"the chat template has no place for the {modality} in such a message", "messages")
