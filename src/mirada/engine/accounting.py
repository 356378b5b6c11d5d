"""Whom the encoder's work counts for."""

from mirada.core.media import Unit
from mirada.core.step import StepResult
from mirada.engine.request import Request


def charge_encoder(result: StepResult, waiting: dict[Unit, list[Request]]) -> None:
    """An encoder call is shared out by tokens, and a unit's part among the requests that wait for it."""
    served: set[Request] = set()
    tokens = sum(unit.tokens for unit in waiting)
    for unit, requests in waiting.items():
        for request in requests:
            request.timings.encoder += result.encoder_seconds * unit.tokens / tokens / len(requests)
        if unit.key in result.encoded:
            served.update(requests)
            for request in requests[:1]:
                request.units_encoded[request.prompt.item_of[unit.key]] += 1
    for request in served:
        request.timings.encoder_calls += 1
