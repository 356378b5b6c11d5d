"""A recurrence keeps one state for a whole sequence. It is large, and cannot be rewound.

A block is one state. Each running sequence owns one, which its chunks update in place. Any other is written once:

- A *snapshot* is the state at the end of a block of tokens. It goes into the prefix cache under that block's key, and
  a prefix can be reused only up to a snapshot. They are taken where later prompts are likely to part from this one.
- Each draft's row leaves a state, and the sequence goes on from that of the last draft that is accepted.

Both take only spare blocks, so a running sequence never lacks one.

A table is made anew for each chunk. It names the state that the chunk starts from, and then each state that it leaves,
as the index of a token and the block that gets the state after it.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.base import CacheGroup, CacheKind, CacheMemory
from mirada.scheduler.drafting import configured_samples
from mirada.scheduler.sequence import Sequence

NO_STATE = -1  # A chunk that starts from it starts from zeros, and a row that has it leaves no state.

SNAPSHOTS_PER_SEQUENCE = 3  # About so many are taken of a prompt and its answer.
IDLE_SNAPSHOTS = 16  # These keep the conversations that are between two turns.
REWRITTEN_TOKENS = 8  # In the next turn, a template may have changed so many of a prompt's last tokens.
QUESTION_LENGTHS = (64, 512, 4096)  # So many of a prompt's last tokens may be a question about the text before them.
LEAST_SHARED_TEXT = 256  # A shorter text gets a snapshot only once a second prompt has begun with it.
COMPARED_ARRIVALS = 8


@dataclass(frozen=True)
class RecurrentCache(CacheKind):
    state_size: int
    """The float32 values in one state."""

    follows_tokens = False

    @property
    def group_name(self) -> str:
        return "recurrent"

    @property
    def state_bytes(self) -> int:
        return 4 * self.state_size

    def slots_per_block(self, block_size: int) -> int:
        return 1

    def table_length(self, tokens: int, block_size: int) -> int:
        """Only the first entry goes to the device as a table. The others become the slots of rows."""
        return 1

    def example_table(self, tokens: int, block_size: int) -> list[int]:
        """It reads no state, so its step gives the same however often it is run."""
        return [NO_STATE, tokens - 1, 0]

    def spare_blocks(self, budgets: Budgets) -> int:
        drafts = configured_samples(budgets) if budgets.drafts else 0
        snapshots = SNAPSHOTS_PER_SEQUENCE * budgets.sequences + IDLE_SNAPSHOTS if budgets.prefix_caching else 0
        return drafts + snapshots

    def pool_blocks(self, memory: CacheMemory, budgets: Budgets) -> int:
        """It takes half the memory, or more if the other layers have no use for the rest.

        It gives way to a sequence of the most tokens, but keeps a quarter, or requests would run one at a time.
        """
        longest = memory.other_block * super().table_length(budgets.max_model_len, budgets.block_size)
        unused = memory.total - budgets.sequences * longest
        share = max(unused, min(memory.total // 2, memory.total - longest), memory.total // 4)
        fitting = min(share, memory.total - memory.other_block) // memory.own_block
        return max(1, min(fitting, budgets.sequences + self.spare_blocks(budgets)))

    def new_group(self, index: int, blocks: int, budgets: Budgets) -> CacheGroup:
        return RecurrentGroup(index, blocks, budgets)


def states_left(table: list[int]) -> Iterator[tuple[int, int]]:
    """The index of each token after which a chunk leaves a state, and its block. Some may be past the chunk's end."""
    return zip(table[1::2], table[2::2], strict=True)


@dataclass
class _States:
    """Those of one running sequence. It holds each block that is named here."""

    own: int = NO_STATE
    start: int = 0
    source: int = NO_STATE
    """This step's chunk starts at token `start`, from the state in `source`."""
    written: dict[int, int] = field(default_factory=dict)
    """What this step's chunk leaves, by the number of tokens that a state has seen."""
    keys: list[bytes] = field(default_factory=list)
    """Those of the blocks of its prefill that a prompt with the same tokens could skip."""
    wanted: set[int] = field(default_factory=set)
    """Its prefill takes a snapshot after so many blocks."""
    answer_key: bytes | None = None
    """That of the latest snapshot of its answer."""

    def others(self) -> dict[int, int]:
        """The blocks that are not its own, by the number of tokens that they have seen."""
        held = {self.start: self.source} | self.written
        return {tokens: block for tokens, block in held.items() if block not in (self.own, NO_STATE)}


class RecurrentGroup(CacheGroup):
    updates_in_place = True

    def __init__(self, index: int, blocks: int, budgets: Budgets) -> None:
        super().__init__(index, blocks, budgets)
        self._prefix_caching = budgets.prefix_caching
        # A third is kept from the running sequences, or a full batch could have neither snapshots nor drafts.
        self._most_running = blocks - blocks // 3 if budgets.prefix_caching or budgets.drafts else blocks
        self._states: dict[int, _States] = {}
        self._arrivals: deque[_States] = deque(maxlen=COMPARED_ARRIVALS)
        self._unwritten: set[bytes] = set()
        """The snapshots that this step takes. Unlike keys and values, they cannot be read in the same step."""

    # ---- The prefix cache

    def find_prefix(self, sequence: Sequence, keys: list[bytes]) -> int:
        """The first group has all these blocks, so another prompt parts from this one there. A third may do so too."""
        if states := self._states.get(sequence.id):
            states.wanted.add(len(keys))
        first = sequence.computed // self.block_size
        for count in range(len(keys), first, -1):
            if self.pool.is_cached(keys[count - 1]) and keys[count - 1] not in self._unwritten:
                return count
        return first

    def reuse_prefix(self, sequence: Sequence, keys: list[bytes]) -> None:
        states = self._states.setdefault(sequence.id, _States())
        [snapshot] = self.pool.share(keys[-1:])
        self._go_on_from(states, len(keys) * self.block_size, snapshot)

    def commit(self, sequence: Sequence, keys: list[bytes]) -> None:
        states = self._states[sequence.id]
        for tokens, block in states.others().items():
            count, rest = divmod(tokens, self.block_size)
            if rest or not sequence.committed_blocks < count <= len(keys) or self.pool.is_cached(keys[count - 1]):
                continue
            key = keys[count - 1]
            self.pool.publish([block], [key])
            self._unwritten.add(key)
            if count > len(states.keys):
                # Of an answer, only the latest is worth its memory.
                if states.answer_key:
                    self.pool.forget(states.answer_key)
                states.answer_key = key

    # ---- Memory

    def can_admit(self, sequence: Sequence, keys: list[bytes]) -> bool:
        snapshot = keys[-1:]
        needed = 1 + len(snapshot) - self.pool.count_owned(snapshot)
        return len(self._states) < self._most_running and needed <= self.pool.available

    def admit(self, sequence: Sequence) -> None:
        states = self._states.setdefault(sequence.id, _States())
        [states.own] = self.pool.allocate(1)
        if not self._prefix_caching:
            return
        states.keys = sequence.block_keys((sequence.length - 1) // self.block_size, self.block_size)
        states.wanted = {tokens // self.block_size for tokens in _likely_partings(sequence)}
        # Prompts that arrive together compute what they have in common once.
        for earlier in self._arrivals:
            earlier.wanted.add(_common_blocks(earlier.keys, states.keys))
        self._arrivals.append(states)

    def reserve(self, sequence: Sequence, end: int) -> int:
        states = self._states[sequence.id]
        if end <= states.start:  # Another group has no room.
            return end
        if sequence.is_decoding:
            end = self._reserve_stream(states, end)
        elif self._awaits_snapshot(sequence, states):
            return sequence.computed
        else:
            self._reserve_prefill(states, end)
        left = [(tokens - 1, block) for tokens, block in states.written.items()]
        sequence.tables[self.index] = [states.source, *itertools.chain(*left)]
        return end

    def free(self, sequence: Sequence) -> None:
        states = self._states.pop(sequence.id)
        self.pool.release([*states.others().values(), states.own])

    def trim(self, running: list[Sequence]) -> None:
        self._unwritten.clear()
        for sequence in running:
            states = self._states[sequence.id]
            if sequence.computed == states.start:
                self._drop_written(states)
            else:
                self._go_on_from(states, sequence.computed, states.written.pop(sequence.computed))
            # An earlier chunk keeps its table, since it may not have been sent to the workers yet.
            sequence.tables = list(sequence.tables)

    def _reserve_stream(self, states: _States, end: int) -> int:
        """The state after its own token always stands, so that one may overwrite the state before it."""
        first = states.start + 1
        if first not in states.written:
            # In a crowded pool, the snapshots of answers would push out those of prompts.
            is_roomy = self.pool.available >= SNAPSHOTS_PER_SEQUENCE * len(self._states)
            takes_snapshot = self._prefix_caching and first % self.block_size == 0 and is_roomy
            states.written[first] = self.pool.allocate(1)[0] if takes_snapshot else states.own
        drafts = self.pool.allocate(min(end - first, self.pool.available))
        states.written.update(enumerate(drafts, first + 1))
        return first + len(drafts)

    def _reserve_prefill(self, states: _States, end: int) -> None:
        for count in sorted(states.wanted):
            tokens = count * self.block_size
            if states.start < tokens <= end and self.pool.available and not self.pool.is_cached(states.keys[count - 1]):
                [states.written[tokens]] = self.pool.allocate(1)
        states.written.setdefault(end, states.own)

    def _awaits_snapshot(self, sequence: Sequence, states: _States) -> bool:
        """Whether it can skip ahead in the next step, to a snapshot that another sequence takes in this one."""
        ahead = states.keys[sequence.computed // self.block_size : sequence.skippable // self.block_size]
        return not self._unwritten.isdisjoint(ahead)

    def _go_on_from(self, states: _States, tokens: int, block: int) -> None:
        self.pool.release(states.others().values())
        states.written = {}
        states.start = tokens
        states.source = block

    def _drop_written(self, states: _States) -> None:
        """The sequence has sat the step out."""
        self.pool.release([block for block in states.written.values() if block != states.own])
        states.written = {}


def _likely_partings(sequence: Sequence) -> Iterator[int]:
    """The numbers of tokens after which a later prompt is likely to differ from this one."""
    prompt = sequence.prompt
    yield sequence.length - 1  # This serves the same prompt, and the other answers to this one.
    yield sequence.prompt_length - REWRITTEN_TOKENS
    if prompt.placements:
        yield prompt.placements[0].start
        yield min(prompt.placements[-1].end, sequence.length - 1)
    for question in QUESTION_LENGTHS:
        text = sequence.prompt_length - question
        if text >= LEAST_SHARED_TEXT and not prompt.placed_between(text, text + 1):
            yield text


def _common_blocks(keys: list[bytes], others: list[bytes]) -> int:
    """A key covers all the blocks before it, so once two differ, all the later ones do."""
    return bisect.bisect_left(range(min(len(keys), len(others))), True, key=lambda index: keys[index] != others[index])
