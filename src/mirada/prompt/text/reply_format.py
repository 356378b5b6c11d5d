"""How one checkpoint writes its thinking and its calls: as its family does, unless its template says otherwise."""

import dataclasses

from mirada.core.config.settings import Settings
from mirada.families.base import Layout
from mirada.output.replies import ReplyFormat
from mirada.output.replies.format import TOOL_FORMATS
from mirada.prompt.text.tokenizer import Tokenizer


def reply_format(layout: Layout, tokenizer: Tokenizer, settings: Settings) -> ReplyFormat:
    replies = layout.replies.override(settings.tool_call_parser, settings.reasoning_parser)
    if settings.tool_call_parser is None and tokenizer.chat_template is not None:
        # The family's own form is tried first.
        for form in (replies.tools, *TOOL_FORMATS.values()):
            if tokenizer.template().writes_calls_as(form):
                replies = dataclasses.replace(replies, tools=form)
                break
    return _with_thinking(replies, tokenizer, has_parser=settings.reasoning_parser is not None)


def _with_thinking(replies: ReplyFormat, tokenizer: Tokenizer, has_parser: bool) -> ReplyFormat:
    """A checkpoint thinks if its template can start an answer with a thought, even the empty one that turns it off.

    The vocabulary says nothing, since checkpoints that never think have the markers too.
    """
    thinking = replies.thinking
    thinks = has_parser or replies.thinks_unasked
    if thinking is not None and tokenizer.chat_template is not None:
        opening_when_off = tokenizer.template().reply_opening(enable_thinking=False)
        opening_when_on = tokenizer.template().reply_opening(enable_thinking=True)
        if thinking.opening in opening_when_off or thinking.opening in opening_when_on:
            thinks = True
        thinking = dataclasses.replace(thinking, turn=opening_when_on.partition(thinking.opening)[0].strip())
    has_answer_tokens = None not in tokenizer.convert_tokens_to_ids(replies.answer)
    return dataclasses.replace(
        replies, thinking=thinking if thinks else None, answer=replies.answer if has_answer_tokens else ()
    )
