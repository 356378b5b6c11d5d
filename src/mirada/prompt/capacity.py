"""How long a prompt may be."""

from dataclasses import dataclass

from mirada.core.errors import RequestError


@dataclass(frozen=True)
class PromptCapacity:
    """The two bounds on a sequence, in tokens."""

    context: int
    kv_cache: int

    @property
    def prompt(self) -> int:
        """The longest prompt that leaves a place for one token of the answer."""
        return min(self.context - 1, self.kv_cache)

    def check(self, tokens: int, exact: bool = True) -> None:
        """Refuses a prompt of that length. Without `exact`, the prompt was not counted to its end."""
        size = f"the prompt has {tokens} tokens" if exact else f"the prompt has at least {tokens} tokens"
        if tokens >= self.context:
            raise RequestError(f"{size}, but the context (max_model_len) is {self.context}, answer included", "prompt")
        if tokens > self.kv_cache:
            raise RequestError(f"{size}, but the KV cache (kv_cache_memory_bytes) holds {self.kv_cache}", "prompt")
