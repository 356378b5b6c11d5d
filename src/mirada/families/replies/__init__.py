"""How a model marks its thinking and its tool calls, and how an answer is taken apart as it streams."""

from mirada.families.replies.format import ReplyFormat, ReplyReader
from mirada.families.replies.stream import Arguments, Call, Content, Piece, Reasoning

__all__ = ["Arguments", "Call", "Content", "Piece", "Reasoning", "ReplyFormat", "ReplyReader"]
