"""From logits to tokens and logprobs. Each row is treated alone, so its result does not depend on the batch."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from mirada.core.outputs import Logprob, Logprobs
from mirada.core.step import Draw, Mask
from mirada.ops.interface import Ops

COLDEST = 1e-5  # below this temperature, sampling is greedy
# For each byte of a mask, what to add to the logits of its eight tokens.
_MASK_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


def sample(ops: Ops, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[Logprobs | None]]:
    """A token for each row of [rows, vocabulary], with logprobs where they are wanted. It overwrites `logits`."""
    reported = [row for row, draw in enumerate(draws) if draw.params.logprobs is not None]
    raw = logits[reported] if reported else logits
    settings = []
    for row, draw in enumerate(draws):
        _adjust(logits[row], draw)
        params = draw.params
        temperature = params.temperature if params.temperature >= COLDEST else 0
        settings.append((temperature, params.top_k, params.top_p, params.min_p, draw.uniform))
    tokens: list[int] = ops.sample(logits, torch.from_numpy(np.array(settings, np.float64))).tolist()
    logprobs: list[Logprobs | None] = [None] * len(draws)
    if reported:
        counts = [draws[row].params.logprobs or 0 for row in reported]
        for row, entry in zip(reported, score(raw, [tokens[row] for row in reported], counts), strict=True):
            logprobs[row] = entry
    return tokens, logprobs


def score(logits: Tensor, tokens: Sequence[int], counts: Sequence[int]) -> list[Logprobs]:
    """For each row, the logprob of its token and of that many of the likeliest."""
    entries = []
    for row, token, count in zip(logits.log_softmax(dim=1), tokens, counts, strict=True):
        entry = {token: Logprob(row[token].item(), 1 + int((row > row[token]).sum()))}
        values, ids = row.topk(min(count, len(row)))
        for rank, (value, other) in enumerate(zip(values.tolist(), ids.tolist(), strict=True), start=1):
            entry[other] = Logprob(value, rank)
        entries.append(entry)
    return entries


def _adjust(logits: Tensor, draw: Draw) -> None:
    """In vLLM's order: biases, then penalties. Masks are unaffected by either."""

    def indices(tokens: Collection[int]) -> Tensor:
        return torch.from_numpy(np.fromiter(tokens, np.int64, len(tokens))).to(logits.device)

    params = draw.params
    if params.logit_bias:
        logits[indices(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = indices(draw.seen)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
    if draw.generated and (params.frequency_penalty or params.presence_penalty):
        counts = logits.new_tensor(list(draw.generated.values()))
        logits[indices(draw.generated)] -= params.frequency_penalty * counts + params.presence_penalty
    banned = draw.banned
    if draw.mask is not None:
        biases = _MASK_BIASES.take(_narrowed(draw.mask, params.allowed_token_ids, banned, len(logits)), axis=0)
        logits += torch.from_numpy(biases.ravel()[: len(logits)]).to(logits.device)
    elif params.allowed_token_ids:
        # If every allowed token is banned just now, one of them is still better than a token that is never allowed.
        allowed = indices(set(params.allowed_token_ids).difference(banned) or params.allowed_token_ids)
        values = logits[allowed]
        logits.fill_(-torch.inf)[allowed] = values
    elif banned:
        logits[indices(banned)] = -torch.inf


def _narrowed(mask: Mask, allowed: list[int] | None, banned: list[int], size: int) -> Mask:
    """The constraint comes first: a list that would leave it no token gives way."""
    for tokens, wanted in ((allowed, True), (banned, False)):
        if tokens:
            flags = np.full(size, not wanted)
            flags[tokens] = wanted
            narrower = mask & np.packbits(flags, bitorder="little")
            mask = narrower if narrower.any() else mask
    return mask
