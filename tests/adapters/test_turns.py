"""The scheduler, with more adapters than slots."""

import itertools
import random

from mirada.core.adapters import NO_SLOT, Adapter, AdapterHalf
from mirada.core.prompt import Positions, Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.step import ChunkResult
from mirada.scheduler.scheduler import Scheduler
from mirada.scheduler.sequence import Sequence
from tests.scheduler.world import budgets_of


class Device:
    """Checks that each chunk finds its own adapter in its slot. An adapter is a letter, and "-" is none."""

    def __init__(self, slots, **budgets):
        self.scheduler = Scheduler(budgets_of(step_tokens=64, **budgets), adapter_slots=slots)
        self.held = [None] * slots
        self.open = {}
        self._ids = itertools.count()

    def add(self, letters, tokens=3, priority=0):
        for letter in letters:
            key = letter.encode()
            adapter = None if letter == "-" else Adapter(None, AdapterHalf(key, {}), key)
            prompt = Prompt([1, 2], Positions.consecutive(2), adapter=adapter)
            sequence = Sequence(
                next(self._ids), prompt, SamplingParams(), random.Random(0), priority, max_length=2 + tokens
            )
            self.open[sequence.id] = sequence, letter
            self.scheduler.add(sequence)

    def step(self):
        """The letters of the step's chunks."""
        step = self.scheduler.schedule()
        for slot, half in step.adapter_loads:
            self.held[slot] = half.key.decode()
        letters = [self.open[chunk.sequence][1] for chunk in step.chunks]
        assert letters == [
            "-" if chunk.adapter_slot == NO_SLOT else self.held[chunk.adapter_slot] for chunk in step.chunks
        ]
        self.scheduler.advance(step, [ChunkResult([7] * len(chunk.samples)) for chunk in step.chunks])
        for sequence, _ in list(self.open.values()):
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)
                del self.open[sequence.id]
        return "".join(sorted(letters))


def test_prompts_that_alternate_run_in_groups():
    device = Device(slots=1)
    device.add("abab-ab", tokens=2)
    assert [device.step() for _ in range(4)] == ["-aaa", "-aaa", "bbb", "bbb"]


def test_a_busy_adapter_starves_no_other():
    device = Device(slots=2)
    device.add("ab")
    device.step()
    device.add("c")
    steps = []
    for _ in range(4):
        steps.append(device.step())
        device.add("ab-")
    assert "-" in steps[1], "a request without an adapter need not wait"
    assert "c" in steps[2]


def test_a_higher_priority_takes_a_slot_at_once():
    device = Device(slots=1)
    device.add("aa-", tokens=9, priority=1)
    device.step()
    device.add("b", tokens=1)
    assert [device.step(), device.step()] == ["-b", "-aa"]


def test_a_lost_step_loads_its_adapter_again():
    device = Device(slots=1)
    device.add("a")
    device.scheduler.take_back(device.scheduler.schedule())
    assert device.step() == "a"


def test_all_end_with_their_own_adapters_in_a_small_cache():
    for seed in range(30):
        generator = random.Random(seed)
        device = Device(slots=generator.randint(1, 3), blocks=8, sequences=5)
        for _ in range(40):
            device.add(
                generator.choices("abcde-", k=generator.randint(0, 2)), generator.randint(1, 9), generator.randint(0, 2)
            )
            device.step()
        while device.open:
            assert device.step()
