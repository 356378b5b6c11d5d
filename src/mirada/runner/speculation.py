"""Sets speculative decoding up for a model on a device."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.opening import open_weights
from mirada.checkpoint.quantization import quantization_of
from mirada.checkpoint.weights import RandomWeights, Weights
from mirada.core.config.settings import Settings
from mirada.core.config.speculation import Speculation
from mirada.core.errors import CheckpointError, SettingError
from mirada.families.eagle3 import read_head
from mirada.layers.config import DecoderConfig
from mirada.layers.decoder import Decoder
from mirada.layers.drafts.base import DraftHead
from mirada.layers.drafts.eagle import EagleHead
from mirada.layers.drafts.mtp import MtpHead, mtp_taps
from mirada.layers.loader import Loader
from mirada.ops.defaults import device_defaults
from mirada.ops.interface import Ops
from mirada.prompt.frontend import Frontend
from mirada.scheduler.drafting import Drafting, HeadSlots
from mirada.scheduler.lookup import PromptLookup

logger = logging.getLogger(__name__)

EXPERTS_SHARE = 0.4  # A mixture is balanced at fewer rows, since a further row brings further experts to read.


def balanced_rows(on_gpu: bool, decoder: DecoderConfig) -> float:
    """Computing so many rows takes as long as reading the weights."""
    share = EXPERTS_SHARE if decoder.experts else 1
    return share * device_defaults(on_gpu).balanced_rows


def drafting_for(speculation: Speculation, on_gpu: bool, decoder: DecoderConfig) -> Drafting:
    for name in speculation.unread:
        logger.warning("speculative_config.%s has no effect here.", name)
    balance = balanced_rows(on_gpu, decoder)
    if speculation.has_head:
        return HeadSlots(speculation.num_speculative_tokens, balance)
    sizes = speculation.prompt_lookup_min, speculation.prompt_lookup_max
    return PromptLookup(speculation.num_speculative_tokens, balance, *sizes)


def head_taps(settings: Settings, target: DecoderConfig) -> Sequence[int]:
    """The layers whose inputs the head reads, for a stage that does not load it."""
    speculation = settings.speculation
    if not speculation or not speculation.has_head:
        return ()
    if not speculation.model:
        return mtp_taps(target)
    with _naming(f"model {speculation.model}"):
        return read_head(Checkpoint(speculation.model, speculation.revision).config, target).taps


def load_head(front: Frontend, settings: Settings, ops: Ops, target: Decoder) -> DraftHead | None:
    speculation = settings.speculation
    if not speculation or not speculation.has_head:
        return None
    if not speculation.model:
        return _load_mtp(front, settings, ops, target)
    if not target.takes_draft_head:
        raise SettingError("this model's decoder cannot take an EAGLE3 head; the method ngram works with it")
    with _naming(f"model {speculation.model}"):
        checkpoint = Checkpoint(speculation.model, speculation.revision)
        config = read_head(checkpoint.config, target.config)
        weights = _open_weights(checkpoint, settings)
        head = EagleHead(Loader(ops, weights), config, target)
        weights.check_all_read()
    return head


def _load_mtp(front: Frontend, settings: Settings, ops: Ops, target: Decoder) -> MtpHead:
    config = front.layout.mtp
    if config is None:
        raise SettingError("the method mtp is not supported for this model's family; the method ngram works with it")
    with _naming("method mtp"):
        weights = _open_weights(front.checkpoint, settings)
        loader = Loader(ops, weights).at(*config.prefixes)
        others = [name for name in weights.names if not name.startswith(loader.prefix)]
        if others and len(others) == len(weights.names):
            prefix = config.prefixes[0]
            raise CheckpointError(f"the checkpoint has no {prefix} tensors; transformers drops them when it saves")
        for name in others:
            weights.skip(name)
        head = MtpHead(loader, target, config)
        weights.check_all_read()
    return head


def _open_weights(checkpoint: Checkpoint, settings: Settings) -> Weights:
    if settings.load_format == "dummy":
        return RandomWeights(settings.seed)
    return open_weights(checkpoint, quantization_of(checkpoint, None))


@contextlib.contextmanager
def _naming(setting: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"speculative_config.{setting}: {error}") from None
