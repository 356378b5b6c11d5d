"""Sets speculative decoding up for a model on a device."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.quantization import scheme_of
from mirada.checkpoint.weights import RandomWeights, StoredWeights, Weights
from mirada.core.errors import CheckpointError, SettingError
from mirada.core.settings import Settings
from mirada.core.speculation import Speculation
from mirada.families.eagle3 import read_head
from mirada.layers.config import DecoderConfig
from mirada.layers.decoder import Decoder
from mirada.layers.eagle import DraftHead
from mirada.layers.loader import Loader
from mirada.layers.model import AnyDecoder
from mirada.ops.interface import Ops
from mirada.scheduler.drafting import Drafting, HeadSlots
from mirada.scheduler.lookup import PromptLookup

logger = logging.getLogger(__name__)

# Rows whose arithmetic takes as long as reading the weights. The CPU's is measured, and the GPU's is on paper.
CPU_BALANCE, GPU_BALANCE = 5, 128
EXPERTS_SHARE = 0.4  # of that: a further row also brings further experts to read


def drafting_for(speculation: Speculation, on_gpu: bool, decoder: DecoderConfig) -> Drafting:
    for name in speculation.unread:
        logger.warning("speculative_config.%s has no effect here.", name)
    balance = (GPU_BALANCE if on_gpu else CPU_BALANCE) * (EXPERTS_SHARE if decoder.experts else 1)
    if speculation.model:
        return HeadSlots(speculation.num_speculative_tokens, balance)
    sizes = speculation.prompt_lookup_min, speculation.prompt_lookup_max
    return PromptLookup(speculation.num_speculative_tokens, balance, *sizes)


def head_taps(settings: Settings, target: DecoderConfig) -> Sequence[int]:
    """The layers whose inputs the head reads, for a stage that does not load it."""
    if not settings.speculation or not (name := settings.speculation.model):
        return ()
    with _naming(name):
        return read_head(Checkpoint(name, settings.speculation.revision).config, target).taps


def load_head(settings: Settings, ops: Ops, target: AnyDecoder) -> DraftHead | None:
    if not settings.speculation or not (name := settings.speculation.model):
        return None
    if not isinstance(target, Decoder):
        raise SettingError("this model's decoder cannot take an EAGLE3 head; the method ngram works with it")
    with _naming(name):
        checkpoint = Checkpoint(name, settings.speculation.revision)
        config = read_head(checkpoint.config, target.config)
        weights: Weights
        if settings.load_format == "dummy":
            weights = RandomWeights(settings.seed)
        else:
            weights = StoredWeights.open(checkpoint.weight_files(), scheme_of(checkpoint, None))
        head = DraftHead(Loader(ops, weights), config, target)
        weights.check_all_read()
    return head


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"speculative_config.model {name}: {error}") from None
