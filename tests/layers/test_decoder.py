"""The shared decoder: replay for every family, mixers from elsewhere, stages, and routers in float32."""

import dataclasses

import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.checkpoint.config import Config
from mirada.checkpoint.weights import RandomWeights
from mirada.core.config.settings import Settings
from mirada.families.gemma3n.config import read_text
from mirada.families.parts.text.llama import read_llama
from mirada.layers.basic import Linear
from mirada.layers.config import MixerConfig
from mirada.layers.decoder import Decoder
from mirada.layers.experts import RoutedExperts, StoredPool
from mirada.layers.loader import Loader
from mirada.layers.mixers.base import Mixer
from mirada.layers.stages import layers_by_stage, possible_cuts
from mirada.media.dummy import dummy_sound
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Batch, Expert, Projection
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend
from mirada.scheduler.caches.full import FullCache
from tests import tiny
from tests.support.driving import scores

needs_kernels = pytest.mark.skipif(not instruction_sets(), reason="only the native kernels replay on a CPU")

PROMPTS = {
    "gemma3n_text": "a text that is longer than the window of the sliding layers",
    "whisper": {"prompt": "<|startoftranscript|>ab", "multi_modal_data": {"audio": (dummy_sound(1, 16_000), 16_000)}},
}
SMALL_LLAMA = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


@needs_kernels
@pytest.mark.parametrize("name", PROMPTS)
def test_decode_steps_are_replayed_and_give_the_same_bits(name, tmp_path, monkeypatch):
    folder = tiny.build(name, tmp_path)
    params = SamplingParams(seed=0, max_tokens=12, ignore_eos=True, logprobs=3)
    passes = []
    run = Decoder.run

    def counted(self, x, *arguments, **named):
        passes.append(len(x))
        return run(self, x, *arguments, **named)

    monkeypatch.setattr(Decoder, "run", counted)
    with LLM(folder, device="cpu", threads=1, enforce_eager=True) as llm:
        [eager] = llm.generate(PROMPTS[name], params)
    assert passes.count(1) == 11
    passes.clear()
    with LLM(folder, device="cpu", threads=1) as llm:
        [replayed] = llm.generate(PROMPTS[name], params)
    assert passes.count(1) == 1  # The model's Python ran once, to be recorded.
    assert scores(replayed) == scores(eager)


@needs_kernels
def test_a_replay_repeats_calls_of_torch_in_order_and_reuses_their_buffers():
    ops = CpuOps(instruction_sets()[0], 1, "float32")
    x = torch.zeros(3, 8)
    gain = torch.linspace(0.5, 2, 8)
    addresses = set()

    def note_address(y):
        addresses.add(y.data_ptr())

    def step():
        y = ops.add(x, to=ops.zeros(3, 8))
        for _ in range(20):
            y = ops.scale(ops.multiply(ops.norm(y, gain, None, 1e-6), gain), 0.7)
            ops.in_place(note_address, ops.soft_cap(y[:, 2:], 3.0))
        return y

    replay = ops.capture(step)
    assert not addresses
    for seed in range(3):
        x.copy_(torch.randn(3, 8, generator=torch.Generator().manual_seed(seed)))
        expected = step()
        addresses.clear()
        assert replay().equal(expected)
        assert len(addresses) == 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class AverageConfig(MixerConfig):
    mixer = f"{__name__}:Average"

    def divides_among(self, shards):
        return shards == 1

    def describe(self):
        return "one average"


class Average(Mixer):
    """The mean of a token and all before it, as attention whose scores are all zero."""

    def __init__(self, loader, config, width, eps):
        self.config = config
        self.cache_kind = FullCache(1, width)
        self.output = Linear(loader.ops, [Projection(torch.eye(width))])
        self._ops = loader.ops

    def __call__(self, x, inputs):
        head = x.unsqueeze(1)
        self._ops.store_kv(head, head, inputs.cache, inputs.batch)
        return self._ops.paged_attention(head, inputs.cache, inputs.batch, 0.0).flatten(1)


def test_a_mixer_from_elsewhere_runs_beside_attention():
    config = read_llama(Config(SMALL_LLAMA | {"num_hidden_layers": 2}, "")).with_layers([0], mixers=(AverageConfig(),))
    loader = Loader(ReferenceOps(torch.device("cpu"), torch.float32), RandomWeights(0))
    decoder = Decoder(loader, config, "model")
    assert decoder.cache_kinds == [FullCache(1, 32), FullCache(2, 16)]
    after_first_layer = decoder.tap([1], 5)
    ids = torch.arange(5, dtype=torch.int32)
    bounds = torch.tensor([0, 5], dtype=torch.int32)
    batch = Batch(ids[None].float(), ids, bounds, bounds[1:], bounds[None, :1], 16)
    x = decoder.embed(ids)
    decoder(x.clone(), [loader.ops.new_cache(kind, 16) for kind in decoder.cache_kinds], batch)

    def weight(name, *shape):
        return loader.constant(f"model.layers.0.{name}.weight", *shape)

    x += torch.rms_norm(x, [32], weight("input_layernorm", 32), config.eps).cumsum(0) / (ids[:, None] + 1)
    normed = torch.rms_norm(x, [32], weight("post_attention_layernorm", 32), config.eps)
    gates = torch.nn.functional.silu(normed @ weight("mlp.gate_proj", 48, 32).T)
    x += gates * (normed @ weight("mlp.up_proj", 48, 32).T) @ weight("mlp.down_proj", 32, 48).T
    torch.testing.assert_close(after_first_layer, x)


def test_stages_are_even_unless_that_would_part_the_layers_that_share_a_cache():
    llama = read_llama(Config({"num_hidden_layers": 30}, ""))
    assert layers_by_stage(llama, 4) == [range(7), range(7, 15), range(15, 22), range(22, 30)]
    gemma = read_text(Config({"num_hidden_layers": 30, "num_kv_shared_layers": 10}, "")).decoder
    assert possible_cuts(gemma) == list(range(1, 19))  # The last ten read the caches of layers 18 and 19.
    assert layers_by_stage(gemma, 2) == [range(15), range(15, 30)]
    assert layers_by_stage(gemma, 4) == [range(7), range(7, 15), range(15, 18), range(18, 30)]
    assert [len(layers) for layers in layers_by_stage(gemma, 19)] == [1] * 18 + [12]


@pytest.fixture(scope="module", params=["glm4v_moe", "ernie"])
def experts_config(request, tmp_path_factory):
    folder = tiny.build(request.param, tmp_path_factory.mktemp(request.param))
    return Frontend(str(folder), Settings()).layout.decoder.experts


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16, pytest.param("int12", marks=needs_kernels)])
def test_these_routers_compute_in_float32_at_any_precision(experts_config, precision):
    """The experts' logits differ by far less than 16 bits can tell, so any rounding changes the choice."""
    if isinstance(precision, str):
        ops = CpuOps(instruction_sets()[0], 1, precision)
    else:
        ops = ReferenceOps(torch.device("cpu"), precision)
    generator = torch.Generator().manual_seed(0)
    count = experts_config.count
    router = torch.randn(32, generator=generator) / 32 + 2e-5 * torch.randn(count, 32, generator=generator)
    x = ops.constant(torch.randn(300, 32, generator=generator))
    expert = Expert(Projection(torch.ones(8, 32)), Projection(torch.ones(8, 32)), Projection(torch.ones(32, 8)))
    pool = StoredPool(experts_config, Projection(router), None, lambda wanted: iter([expert] * len(wanted)))
    routing = RoutedExperts(Loader(ops, RandomWeights(0)), pool, (0, 0)).route(x)

    ranked = (x.double() @ router.double().T).topk(experts_config.per_token + 1)
    clear = (ranked.values[:, :-1] - ranked.values[:, 1:]).amin(1) > 1e-6  # Float32 can tell these apart.
    assert clear.sum() > 250
    assert routing.chosen[clear].tolist() == ranked.indices[clear, :-1].tolist()
