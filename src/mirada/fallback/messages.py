"""For a processor that has no chat template, and takes sound only within a conversation.

Its tokenizer is that of a tekken.json, which goes from messages to tokens without a text in between. So the "text" of
such a chat is its messages as JSON.
"""

import base64
import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import RequestError
from mirada.core.media import Samples
from mirada.fallback.processor import DecodedItem, PromptProcessor
from mirada.prompt.text.tokenizer import JOINER


class MessageProcessor(PromptProcessor):
    def __init__(self, processor: Any, config: Any, checkpoint: Checkpoint) -> None:
        convert: Any = convert_tekken_tokenizer
        tokenizer = convert(str(checkpoint.folder / "tekken.json"), chat_template="")
        super().__init__(processor, config, tokenizer)

    def _process(self, text: str, items: Sequence[DecodedItem], options: Mapping[str, Any], is_chat: bool) -> Any:
        if not is_chat:
            if items:
                raise RequestError("it takes audio only in a chat")
            return self.tokenizer(text, return_tensors="pt")
        if options:
            raise RequestError(f"it takes no {min(options)}")
        chat = json.loads(text.replace(JOINER, ""))  # This tokenizer never looks for markup in a message.
        sounds = iter(items)
        for message in chat["messages"]:
            for part in message["content"] if isinstance(message["content"], list) else ():
                if part["type"] == "audio":
                    part["base64"] = base64.b64encode(_wav(next(sounds).data, self.sample_rate)).decode()
        return self._processor.apply_chat_template(chat["messages"], continue_final_message=chat["continued"])

    def _chat(self, modalities: Sequence[str], text: str) -> str:
        return self.write([self._question(modalities, text)], continued=False)

    def _placeholder(self, modality: str) -> str:
        return str(getattr(self._processor, f"{modality}_token"))

    @staticmethod
    def write(messages: Sequence[Mapping[str, Any]], continued: bool) -> str:
        return json.dumps({"messages": messages, "continued": continued}, ensure_ascii=False)


def _wav(samples: Samples, rate: int) -> bytes:
    """One channel of float32. Python's own writer knows only integers, which would round the samples."""
    data = samples.astype("<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    body = b"WAVE" + form + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body
