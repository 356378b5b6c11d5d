"""From logits to tokens and logprobs. Each row is treated alone, so its result does not depend on the batch.

Nothing here waits for the device, except a call of `Scores`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.outputs import Logprob, Logprobs
from mirada.core.step import Mask, SampleSpec
from mirada.ops.interface import Ops

COLDEST = 1e-5  # Below this temperature, sampling is greedy.
SETTINGS = 5  # `settings_of` gives so many numbers.

Scores = Callable[[], list[Logprobs]]


class Samples(NamedTuple):
    each: Sequence[SampleSpec]
    settings: Tensor
    """[samples, SETTINGS] on the device: `settings_of` each."""


def not_finite(what: str, dtype: torch.dtype) -> str:
    advice = "; some models overflow float16, so try dtype='bfloat16' or 'float32'" if dtype == torch.float16 else ""
    return f"{what} is not finite{advice}"


def settings_of(spec: SampleSpec) -> tuple[float, ...]:
    params = spec.params
    temperature = params.temperature if params.temperature >= COLDEST else 0
    return temperature, params.top_k, params.top_p, params.min_p, spec.uniform


def sample(ops: Ops, logits: Tensor, samples: Samples) -> tuple[Tensor, list[tuple[list[int], Scores]]]:
    """A token for each row of [rows, vocabulary], and groups of rows with their logprobs. It overwrites `logits`."""
    by_count: dict[int, list[int]] = {}  # The order of tokens that tie depends on how many are asked for.
    for row, spec in enumerate(samples.each):
        if spec.params.logprobs is not None:
            by_count.setdefault(spec.params.logprobs, []).append(row)
    indices = [ops.upload(torch.tensor(rows)) for rows in by_count.values()]
    raw = [logits.index_select(0, index) for index in indices]
    _adjust(ops, logits, samples.each)
    tokens = ops.sample(logits, samples.settings)
    groups = []
    for (count, rows), index, raw_logits in zip(by_count.items(), indices, raw, strict=True):
        groups.append((rows, score(ops, raw_logits, tokens[index], count)))
    return tokens, groups


def score(ops: Ops, logits: Tensor, tokens: Tensor, count: int) -> Scores:
    """For each row, the logprob of its token and of the `count` likeliest."""
    logprobs = logits.log_softmax(dim=1)
    own = logprobs.gather(1, tokens[:, None])
    likeliest = logprobs.topk(min(count, logits.shape[1]))
    better = logprobs.gt_(own).sum(dim=1).long()  # A CPU counts floats three times as fast as flags.
    wait = ops.download([tokens, own[:, 0], better, *likeliest])

    def entries() -> list[Logprobs]:
        rows = []
        for token, value, above, values, others in zip(*(column.tolist() for column in wait()), strict=True):
            entry = {token: Logprob(value, 1 + above)}
            for place, other in enumerate(others):
                entry[other] = Logprob(values[place], 1 + place)
            rows.append(entry)
        return rows

    return entries


class _Entries:
    """Places in the logits with a number for each, gathered over all rows so that they are changed at once."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._tokens: list[npt.NDArray[np.int64]] = []
        self._numbers: list[npt.NDArray[np.float32]] = []

    def add(self, row: int, tokens: Collection[int], numbers: npt.ArrayLike) -> None:
        self.rows.append(row)
        self._tokens.append(np.fromiter(tokens, np.int64, len(tokens)))
        self._numbers.append(np.full(len(tokens), numbers, np.float32))

    def change(self, ops: Ops, logits: Tensor, how: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`how` is given the logits there and the numbers."""
        if self.rows:
            pairs = np.stack([np.repeat(self.rows, [len(t) for t in self._tokens]), np.concatenate(self._tokens)])
            places = ops.upload(torch.from_numpy(pairs)).unbind()
            logits[places] = how(logits[places], ops.upload(torch.from_numpy(np.concatenate(self._numbers))))


def _adjust(ops: Ops, logits: Tensor, samples: Sequence[SampleSpec]) -> None:
    """In vLLM's order: biases, then penalties. Masks are unaffected by either."""
    biases = _Entries()
    repeated = _Entries()
    counted = _Entries()
    banned = _Entries()
    masks: dict[int, Mask] = {}
    size = logits.shape[1]
    for row, spec in enumerate(samples):
        params = spec.params
        if params.logit_bias:
            biases.add(row, params.logit_bias, list(params.logit_bias.values()))
        if params.repetition_penalty != 1:
            repeated.add(row, spec.seen, params.repetition_penalty)
        if spec.generated and (params.frequency_penalty or params.presence_penalty):
            counts = np.fromiter(spec.generated.values(), np.float32)
            counted.add(row, spec.generated, params.frequency_penalty * counts + params.presence_penalty)
        if spec.mask is not None or params.allowed_token_ids:
            mask = np.packbits(np.ones(size, bool), bitorder="little") if spec.mask is None else spec.mask
            masks[row] = _narrowed(mask, params.allowed_token_ids, spec.banned, size)
        elif spec.banned:
            banned.add(row, spec.banned, -np.inf)
    biases.change(ops, logits, torch.add)
    repeated.change(ops, logits, lambda values, penalty: torch.where(values > 0, values / penalty, values * penalty))
    counted.change(ops, logits, torch.sub)
    banned.change(ops, logits, lambda _, lowest: lowest)
    for row, mask in masks.items():
        hidden = np.unpackbits(~mask, count=size, bitorder="little").view(bool)
        logits[row].masked_fill_(ops.upload(torch.from_numpy(hidden)), -torch.inf)
        if first := samples[row].pooled_from:
            others = logits[row, :first]
            others += torch.where(logits[row, first:].logsumexp(dim=0) > others.amax(), -torch.inf, 0)


def _narrowed(mask: Mask, allowed: list[int] | None, banned: list[int], size: int) -> Mask:
    """The constraint comes first, then the allowed tokens: a list that would leave no token gives way."""
    for tokens, wanted in ((allowed, True), (banned, False)):
        if tokens:
            flags = np.full(size, not wanted)
            flags[tokens] = wanted
            narrower = mask & np.packbits(flags, bitorder="little")
            mask = narrower if narrower.any() else mask
    return mask
