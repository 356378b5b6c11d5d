"""Requests go where their media and prefixes are, spread when that is better, and keep away from a dead replica."""

import functools
import gc
import itertools
import queue
import random
import threading
import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from mirada import LLM, SamplingParams
from mirada.core.errors import EngineStoppedError, RequestError
from mirada.core.prompt import Positions, Prompt
from mirada.core.timings import Timings
from mirada.engine import metrics, replicas, routing
from mirada.engine.generation import GenerateTask
from mirada.engine.replicas import Replicas
from mirada.engine.request import Request
from mirada.engine.routing import CacheKeys, ReplicaState, choose
from mirada.scheduler.sequence import Sequence
from mirada.server.exporter import Exporter
from tests.support.dividing import BASE, PARAMS, assert_same, conversations
from tests.support.driving import metric, noise, with_images

pytestmark = pytest.mark.timeout(120)

SHORT = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


@contextmanager
def replicated(folder, count, **settings):
    """The front end of one engine, over its own loop and those of others."""
    with ExitStack() as stack:
        first, *others = (stack.enter_context(LLM(folder, **settings)) for _ in range(count))
        first.loops = [llm.engine.loop for llm in (first, *others)]
        first.engine.loop = Replicas(first.loops)
        yield first


@pytest.fixture
def llm(tiny_smolvlm):
    with replicated(tiny_smolvlm, 2, threads=1) as llm:
        yield llm


def routed(llm):
    return [entry.value for entry in llm.get_metrics() if entry.name == "mirada:requests_routed"]


def tokens(seed, count):
    return random.Random(seed).choices(range(40, 100), k=count)


def request(llm, ids, listener, params=SHORT, salt=None):
    prompt = Prompt(ids, Positions.consecutive(len(ids)), cache_salt=salt)
    return Request("", GenerateTask(llm.engine, params), prompt, Timings(), listener)


@contextmanager
def paused(llm):
    """Meanwhile the loops take no request in."""
    go = threading.Event()
    for loop in llm.loops:
        loop.post(go.wait)
    try:
        yield
    finally:
        go.set()


def test_a_burst_of_questions_encodes_each_new_photo_once(llm):
    prompts = [with_images(f"{'q' * n}<image>", noise(photo)) for photo in (0, 1) for n in range(6)]
    with paused(llm):
        heard = queue.SimpleQueue()
        for prompt in prompts:
            planned = llm.engine.prompts.plan_prompt(llm.engine.prompts.parse(prompt))
            made = llm.engine.prepare(planned, GenerateTask(llm.engine, SHORT), heard.put, "")
            llm.engine.submit([made])
    assert all(heard.get().finished for _ in prompts)
    assert routed(llm) == [6, 6]
    assert metric(llm, "encoder_units") == 10
    key = made.prompt.placements[0].unit.key
    assert llm.engine.loop.output_of(key) is llm.loops[1].output_of(key) is not None

    for _ in range(2):  # when it is the other's turn too
        llm.generate(with_images("later <image>", noise(1)), SHORT)
    assert routed(llm) == [6, 8]
    assert metric(llm, "encoder_units") == 10


def test_a_conversation_stays_with_its_prefix_unless_its_salt_differs(llm):
    heard = queue.SimpleQueue()
    for length, salt, cached in [(33, None, 0), (49, None, 32), (65, None, 48), (65, "other", 0)]:
        llm.engine.submit([request(llm, tokens(0, length), heard.put, salt=salt)])
        assert heard.get().num_cached_tokens == cached
    assert routed(llm) == [3, 1]


def test_a_shared_system_prompt_does_not_pile_up(llm):
    prompts = [{"prompt_token_ids": tokens(0, 200) + tokens(n, 20)} for n in range(1, 12)]
    llm.generate(prompts[0], SHORT)
    together = llm.generate(prompts[1:], SHORT)
    assert abs(routed(llm)[0] - routed(llm)[1]) <= 3
    for prompt, output in zip(prompts[1:], together, strict=True):
        assert output.outputs[0].token_ids == llm.generate(prompt, SHORT)[0].outputs[0].token_ids


def test_an_abort_reaches_its_replica_and_leaves_nothing(llm):
    heard, endless = queue.SimpleQueue(), SHORT.clone(max_tokens=2000)
    requests = [request(llm, tokens(n, 40), heard.put, endless) for n in range(4)]
    gc.disable()  # a request holds pixels, so it must go without the collector
    try:
        with paused(llm):
            llm.engine.submit(requests)
            for one in requests:
                llm.engine.abort(one)
        assert [heard.get().outputs[0].finish_reason for _ in requests] == ["abort"] * 4
        for loop in llm.loops:
            loop.call(lambda: None)
        left = weakref.ref(one)
        del one, requests
        assert left() is None
    finally:
        gc.enable()
    assert routed(llm) == [2, 2]
    assert [(replica.state().load, len(replica._expected_keys)) for replica in llm.engine.loop._replicas] == [
        (0, 0)
    ] * 2


def test_a_request_that_races_with_a_death_goes_to_the_other(llm, monkeypatch):
    doomed, submit = llm.loops[0], llm.loops[0].submit
    monkeypatch.setattr(doomed, "submit", lambda requests: (doomed.stop(), submit(requests)))
    assert all(output.finished for output in llm.generate(["a", "b", "c"], SHORT))
    llm.generate("d", SHORT)
    assert (routed(llm), metric(llm, "num_replicas_alive")) == ([0, 4], 1)
    llm.engine.loop.stop()
    for call in (llm.engine.check_health, lambda: llm.engine.submit([request(llm, [50], print)])):
        with pytest.raises(EngineStoppedError):
            call()


def die_at(loop, step):
    """The step is lost when it has been scheduled and has drawn its random numbers."""
    wait, steps = loop.runner.wait, itertools.count()

    def wait_or_die(launch):
        if next(steps) == step:
            raise EngineStoppedError("its worker has gone")
        return wait(launch)

    loop.runner.wait = wait_or_die


@pytest.mark.parametrize("step", [0, 1, 3, 9])
@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "prompt_lookup_min": 1}])
def test_the_answers_of_a_dead_replica_go_on_in_another_unchanged(tiny_smolvlm, step, drafts):
    chats = [chat for chat in conversations(sees=True) for _ in range(2)]  # so that each replica gets every kind
    params = [own.clone(seed=5) for own in PARAMS for _ in range(2)]
    with replicated(tiny_smolvlm, 2, **BASE, speculative_config=drafts) as llm:
        expected = llm.chat(chats, params)
        for loop in llm.loops:
            loop.call(loop.scheduler.forget_prefixes)
        die_at(llm.loops[0], step)
        assert_same(llm.chat(chats, params), expected)
        assert metric(llm, "num_replicas_alive") == 1


def test_a_request_that_stops_replica_after_replica_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr(replicas, "MOST_REPLICAS_LOST", 2)
    with replicated(tiny_llama, 3, **BASE) as llm:
        for loop in llm.loops[:2]:
            die_at(loop, 0)
        with pytest.raises(RequestError, match="2 replicas stopped while computing this request: its worker has gone"):
            llm.generate("a", SHORT)
        assert llm.generate("b", SHORT)[0].finished


def test_a_request_that_is_aborted_as_its_replica_dies_ends(llm):
    heard = queue.SimpleQueue()
    with paused(llm):
        llm.engine.submit([one := request(llm, tokens(0, 40), heard.put, SHORT.clone(max_tokens=2000))])
        llm.loops[0].fail("its worker has gone")
        llm.engine.abort(one)
    assert heard.get().outputs[0].finish_reason == "abort"
    assert routed(llm) == [1, 1]  # a counter that fell would be taken for a restart


def test_metrics_are_merged_and_exported(llm):
    outputs = llm.generate([{"prompt_token_ids": tokens(n, 10 + n)} for n in range(4)], SHORT)
    llm.loops[0].stop()
    names = [(entry.name, *entry.labels.values()) for entry in llm.get_metrics()]
    assert len(names) == len(set(names))
    assert metric(llm, "prompt_tokens") == sum(len(output.prompt_token_ids) for output in outputs)

    extra = metrics.merged([*metrics.balancing_metrics(3, 1.5), *metrics.balancing_metrics(4, 1.25)])
    server, unused = SimpleNamespace(metrics_prefix="vllm"), SimpleNamespace(used=0)
    engine = SimpleNamespace(get_metrics=lambda: llm.get_metrics() + extra)
    service = SimpleNamespace(server=server, names=["m"], engine=engine)
    text = Exporter(service, SimpleNamespace(sequences=unused, bytes=unused)).text().decode()
    lines = text.replace('engine="0",', "").replace(',model_name="m"', "").replace('model_name="m"', "").splitlines()
    assert set(lines) >= {
        "vllm:num_replicas_alive{} 1.0",
        'vllm:requests_routed_total{,replica="0"} 2.0',
        "vllm:request_prompt_tokens_count{} 4.0",
        "vllm:request_prompt_tokens_sum{} 46.0",
        'vllm:request_prompt_tokens_bucket{le="10.0"} 1.0',
        'vllm:request_prompt_tokens_bucket{le="20.0"} 4.0',
        "vllm:eplb_experts_moved_total{} 7.0",
        "vllm:eplb_imbalance{} 1.5",
    }


def test_usage_is_a_mean_and_other_gauges_are_sums():
    names = "mirada:kv_cache_usage_perc", "mirada:num_requests_running"
    gauges = [metrics.Gauge(name, {}, value) for value in (0.25, 0.75) for name in names]
    assert [gauge.value for gauge in metrics.merged(gauges)] == [0.5, 1]


def test_a_long_prompt_is_hashed_only_at_its_start(llm, monkeypatch):
    asked = []
    monkeypatch.setattr(Sequence, "block_keys", lambda self, count, size: asked.append(count) or [b""] * count)
    long = request(llm, tokens(0, 100_001), print)
    long.answers = long.task.new_answers(long, itertools.count(), random.Random(0))
    needs = replicas.cache_keys(long, llm.engine.budgets)
    assert (needs.tokens, max(asked)) == (100_000, replicas.MOST_BLOCKS)


@pytest.mark.parametrize("seed", range(5))
def test_no_other_replica_is_better_in_every_way(seed):
    numbers = random.Random(seed)
    for _ in range(200):
        blocks = [b"block %d" % n for n in range(numbers.choice([0, 1, 7, 256]))]
        units = [b"unit %d" % n for n in range(numbers.choice([0, 1, 16]))]
        needs = CacheKeys(16 * len(blocks) * numbers.choice([1, 25]), blocks, 16, units)
        count, upto = numbers.choice([1, 2, 5, 64]), functools.partial(numbers.randint, 0)
        states = [(upto(50), numbers.random() < 0.2, upto(len(blocks)), upto(len(units))) for _ in range(count)]
        looks = []

        def holder(keys, looks=looks):
            return lambda key: looks.append(key) or key in keys

        offers = [
            ReplicaState(load, full, holder({*blocks[:held], *units[:made]})) for load, full, held, made in states
        ]
        load, full, held, made = chosen = states[choose(needs, offers)]
        assert len(looks) <= len(states) * (9 + len(units))
        assert not full or all(state[1] for state in states)
        for other in (state for state in states if state[1] == full and state != chosen):
            assert other[0] > load or other[2] < held or other[3] < made
            assert load - other[0] <= needs.tokens / routing.PREFILL_TOKENS + routing.ENCODING_COST * bool(units)
