"""`no_repeat_ngram_size`: no run of so many tokens may come twice in an answer. The prompt does not count."""


class NgramBan:
    """A token costs one pass over a run, however long the answer is."""

    def __init__(self, size: int) -> None:
        self._context = size - 1
        """The tokens of a run before its last."""
        self._tokens: list[int] = []
        self._places: dict[int, list[int]] = {}
        """By the hash of a context, the places of the tokens that have followed it."""

    def hear(self, token_ids: list[int]) -> None:
        for token in token_ids:
            place = len(self._tokens)
            if place >= self._context:
                context = tuple(self._tokens[place - self._context :])
                self._places.setdefault(hash(context), []).append(place)
            self._tokens.append(token)

    def banned_after(self, drafts: list[int]) -> list[int]:
        """The tokens that would complete a repeat, if the answer went on with these drafts."""
        size = self._context
        tokens = self._tokens
        latest = tokens[max(len(tokens) - size, 0) :] + drafts
        if len(latest) < size:
            return []
        context = latest[len(latest) - size :]
        places = self._places.get(hash(tuple(context)), ())
        banned = [tokens[place] for place in places if tokens[place - size : place] == context]
        # The runs that end in a draft are not in the index.
        return banned + [latest[end] for end in range(size, len(latest)) if latest[end - size : end] == context]
