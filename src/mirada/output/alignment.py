"""An answer together with what its alignment heads attended with, from which its words can be timed."""

from dataclasses import dataclass

import numpy as np

from mirada.core.outputs import CompletionOutput
from mirada.core.step import ChunkResult, Halves


@dataclass(kw_only=True)
class AlignedOutput(CompletionOutput):
    keys: Halves
    """[context rows, heads, dim]"""
    queries: Halves
    """[tokens, heads, dim]: those of the rows that the answer's tokens were sampled from."""


class AlignmentRecord:
    """Collects them from the results of one sequence."""

    def __init__(self) -> None:
        self._keys: Halves | None = None
        self._queries: list[Halves] = []

    def add(self, result: ChunkResult) -> None:
        if result.alignment_keys is not None:
            self._keys = result.alignment_keys
        if result.alignment_queries is not None:
            self._queries.append(result.alignment_queries[: len(result.token_ids)])

    def added_to(self, output: CompletionOutput) -> CompletionOutput:
        """An answer that was aborted before its first step stays as it is."""
        if self._keys is None:
            return output
        queries = np.concatenate(self._queries)[: len(output.token_ids)]
        return AlignedOutput(**vars(output), keys=self._keys, queries=queries)
