"""How a prediction is followed through an answer, and how repeats are banned, for any texts."""

import itertools
import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mirada.scheduler.drafting import predicted_drafts
from mirada.scheduler.ngram_ban import NgramBan
from mirada.scheduler.prediction import PredictedText, Prediction

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


class Words:
    """A token is a tag, a word with the space before it, or any other character."""

    def __init__(self):
        self.ids = {}
        self.spellings = []

    def token_bytes(self, token):
        return self.spellings[token]

    def encode(self, text, add_special_tokens=False):
        pieces = re.findall(r"</?[a-z]+>| ?[a-z]+[0-9]*|[0-9]+|[\s\S]", text)
        for piece in pieces:
            if piece not in self.ids:
                self.ids[piece] = len(self.spellings)
                self.spellings.append(piece.encode())
        return [self.ids[piece] for piece in pieces]


class Stream(SimpleNamespace):
    __hash__ = object.__hash__


def decode(predicted, answer):
    """Gives the steps and the rows that the answer takes alone on a CPU, and the prediction's state after it."""
    words = Words()
    prediction = Prediction(PredictedText(predicted, words, 10**9))
    stream = Stream(prediction=prediction, length=0, max_length=10**9)
    rest = words.encode(answer)
    steps = rows = 0
    while rest:
        drafts = predicted_drafts([stream], 1, 5, 255, 0).get(stream, [])
        agreeing = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(drafts, rest, strict=False))
        count = 1 + len(list(agreeing))
        for token in rest[:count]:
            prediction.hear(token)
        del rest[:count]
        steps += 1
        rows += 1 + len(drafts)
    return steps, rows, prediction


def prose(rng, length):
    """A few words are common and most are rare, as in a language."""
    return "".join(f" w{int(5000 ** rng.random())}" for _ in range(length))


@SEEDED
@given(st.integers(), st.lists(st.sampled_from(["insert", "delete", "replace", "move", "tag"]), max_size=6))
def test_an_edit_costs_a_few_steps(seed, edits):
    rng = random.Random(seed)
    passages = [prose(rng, 30) for _ in range(12)]
    predicted = "".join(passages)
    unedited, _, _ = decode(predicted, predicted)
    new_words = 0
    for edit in edits:
        at = rng.randrange(len(passages))
        if edit == "move":
            passages.insert(rng.randrange(len(passages)), passages.pop(at))
        elif edit == "tag":
            passages[at] = f"<b>{passages[at].lstrip()}</b>"
            new_words += 2
        else:
            passages[at : at + (edit != "insert")] = [] if edit == "delete" else [prose(rng, 5)]
            new_words += 5 * (edit != "delete")
    steps, _, _ = decode(predicted, "".join(passages))
    assert unedited < 20
    assert steps <= unedited + new_words + 14 * len(edits)


@SEEDED
@given(*[st.lists(st.sampled_from([" a", "a", " b", " ", "1", "<t>", "\n"]), max_size=60).map("".join)] * 2)
def test_the_counts_add_up_and_chances_never_rise(predicted, answer):
    words = Words()
    text = PredictedText(predicted, words, 10**9)
    prediction = Prediction(text)
    accepted = 0
    for count, token in enumerate(words.encode(answer), 1):
        drafts = list(itertools.islice(prediction.drafts(), 40))
        assert all(0 <= draft.token < len(words.spellings) for draft in drafts)
        assert all(1 >= one.chance >= later.chance > 0 for one, later in itertools.pairwise(drafts))
        prediction.hear(token)
        assert accepted <= prediction.accepted <= min(count, len(text.tokens))
        accepted = prediction.accepted
    assert prediction.accepted + prediction.rejected == len(text.tokens)
    assert decode(predicted, predicted)[2].rejected == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_wrong_prediction_costs_next_to_nothing(seed):
    rng = random.Random(seed)
    _, rows, prediction = decode(prose(rng, 3000), prose(rng, 1000))
    assert rows < 1150  # A further row costs a sixth of a step.
    assert prediction.accepted < 30


def test_markup_between_paragraphs_is_learnt():
    """Only the numbers and the end of each paragraph cannot be known."""
    rng = random.Random(0)
    paragraphs = [prose(rng, 15) for _ in range(40)]
    boxes = ["".join(f"[loc_{rng.randrange(500)}]" for _ in range(4)) for _ in paragraphs]
    answer = "".join(f"<text>{box}{text.lstrip()}</text>\n" for box, text in zip(boxes, paragraphs, strict=True))
    steps, _, prediction = decode("".join(paragraphs), answer)
    assert steps < 7 * len(paragraphs)
    assert prediction.rejected == 0


def test_columns_whose_lines_are_drawn_in_turn():
    rng = random.Random(0)
    lines = [prose(rng, 12) for _ in range(80)]
    steps, _, _ = decode("".join(lines), "".join(lines[0::2] + lines[1::2]))
    assert steps < 4 * len(lines)


@pytest.mark.parametrize("predicted", [" a" * 50_000, " a b" * 25_000], ids=["one word", "two words"])
def test_a_token_reads_little_of_a_prediction_that_repeats_itself(predicted):
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    words = Words()
    text = PredictedText(predicted, words, 10**9)
    text.words = Counting(text.words)
    prediction = Prediction(text)
    answer = words.encode(" a b a a a a c" * 50)
    for token in answer:
        prediction.hear(token)
    assert text.words.reads < 40 * len(answer)


def test_tokens_that_the_model_lacks_are_never_drafted():
    assert PredictedText(" a b c a", Words(), vocabulary_size=2).tokens == [0, 1, 0]


@SEEDED
@given(st.integers(1, 5), st.lists(st.integers(0, 2), max_size=40), st.lists(st.integers(0, 2), max_size=12))
def test_a_ban_names_the_tokens_that_would_repeat_a_run(size, heard, drafts):
    ban = NgramBan(size)
    ban.hear(heard)
    answer = heard + drafts
    runs = [answer[start : start + size] for start in range(len(answer) - size + 1)]
    assert set(ban.banned_after(drafts)) == {token for token in range(3) if [*answer, token][-size:] in runs}
