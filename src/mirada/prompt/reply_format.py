"""How one checkpoint writes its thinking and its calls: as its family does, unless its template says otherwise."""

import dataclasses

from mirada.core.settings import Settings
from mirada.families.base import Layout
from mirada.families.replies import ReplyFormat
from mirada.families.replies.format import TOOL_FORMATS
from mirada.prompt.tokenizer import Tokenizer


def reply_format(layout: Layout, tokenizer: Tokenizer, settings: Settings) -> ReplyFormat:
    replies = layout.replies.override(settings.tool_call_parser, settings.reasoning_parser)
    if settings.tool_call_parser is None and tokenizer.chat_template is not None:
        forms = filter(tokenizer.template().writes_calls_as, (replies.tools, *TOOL_FORMATS.values()))
        replies = dataclasses.replace(replies, tools=next(forms, replies.tools))
    return _with_thinking(replies, tokenizer, asked=settings.reasoning_parser is not None)


def _with_thinking(replies: ReplyFormat, tokenizer: Tokenizer, asked: bool) -> ReplyFormat:
    """A checkpoint thinks if its template can start an answer with a thought, even the empty one that turns thinking
    off. The vocabulary says nothing: checkpoints that never think have the markers too."""
    thinking, asked = replies.thinking, asked or replies.thinks_unasked
    answer = () if None in tokenizer.convert_tokens_to_ids(replies.answer) else replies.answer
    if thinking is not None and tokenizer.chat_template is not None:
        openings = [tokenizer.template().reply_opening(enable_thinking=wish) for wish in (False, True)]
        asked = asked or any(thinking.opening in opening for opening in openings)
        thinking = dataclasses.replace(thinking, turn=openings[1].partition(thinking.opening)[0].strip())
    return dataclasses.replace(replies, thinking=thinking if asked else None, answer=answer)
