"""Every class in transformers that writes about pictures or sound matches its own `generate`, or is refused."""

import pytest

from mirada.fallback.model import FallbackModel
from tests.fallback.page import FORCED, listed_rows, outcome_of, row
from tests.tiny import generic

IN_CI = ("llava", "lfm2_vl", "qwen2_audio")
ON_THE_PAGE = "run python -m tests.fallback.page"

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.long) for name in generic.CLASSES]
)
def test_it_matches_or_is_refused_as_the_manual_says(model_type, tmp_path):
    try:
        outcome = outcome_of(model_type, tmp_path)
    except ImportError as error:
        pytest.skip(" ".join(str(error).split()))
    assert outcome.faults == []
    assert listed_rows().get(model_type) == row(model_type, outcome), f"if that is right, {ON_THE_PAGE} {model_type}"


def test_the_manual_lists_every_class_and_enough_of_them_match():
    rows = listed_rows()
    assert list(rows) == list(generic.CLASSES), ON_THE_PAGE
    assert sum("| Matches" in line and FORCED not in line for line in rows.values()) >= 25


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["llava", "lfm2_vl"])
def test_the_sweep_sees_media_in_the_wrong_order(model_type, tmp_path, monkeypatch):
    encode = FallbackModel._encode_prompt
    monkeypatch.setattr(FallbackModel, "_encode_prompt", lambda *given: [rows.roll(1, 0) for rows in encode(*given)])
    outcome = outcome_of(model_type, tmp_path)
    assert outcome.matched == ["text"]
    assert any(fault.startswith("image, logprobs") for fault in outcome.faults)
