"""How a model marks its thinking and its tool calls, and how an answer is taken apart as it streams."""

from mirada.output.replies.format import ReplyFormat, ReplyReader
from mirada.output.replies.stream import Arguments, Call, Content, Piece, Reasoning

__all__ = ["Arguments", "Call", "Content", "Piece", "Reasoning", "ReplyFormat", "ReplyReader"]
