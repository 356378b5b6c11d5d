"""Writes the table of models in docs/reference/fallback.md: `python -m tests.fallback.page [MODEL_TYPE...]`."""

import re
import sys
import tempfile
from pathlib import Path

from mirada.families.registry import native_family
from tests.fallback.sweep import Outcome, sweep
from tests.tiny import generic

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "fallback.md"
HEADING = "| `model_type` | Result | Prompts |\n|---|---|---|\n"
FORCED = "has a native family"


def outcome_of(model_type, folder) -> Outcome:
    if cause := generic.HINTS.get(model_type, generic.Hint()).cannot:
        return Outcome(unbuilt=cause)
    return sweep(generic.build(model_type, folder))


def row(model_type, outcome: Outcome) -> str:
    name = f"`{model_type}`" + (f" ({FORCED})" if native_family([generic.CLASSES[model_type]]) else "")
    if outcome.unbuilt:
        return f"| {name} | Not tested | {_sentence(outcome.unbuilt)} |"
    if outcome.refusal:
        return f"| {name} | Refused | {_sentence(outcome.refusal.removeprefix('cannot run through transformers: '))} |"
    result = "Matches, on Mirada's decoder" if outcome.is_native else "Matches"
    lists = {"": outcome.matched, "refused: ": outcome.refused, "not compared: ": outcome.unchecked}
    lists["exact only in float32: "] = outcome.rough
    prompts = "; ".join(label + ", ".join(names) for label, names in lists.items() if names)
    return f"| {name} | {result} | {_sentence(prompts)} |"


def listed_rows() -> dict[str, str]:
    table = PAGE.read_text().partition(HEADING)[2]
    return {match[1]: match[0] for match in re.finditer(r"^\| `([^`]+)`.*", table, re.MULTILINE)}


def _sentence(text):
    """Without the message of transformers' own error, which is long, and changes from one release to the next."""
    text = re.split(r": \w+Error", text)[0].replace("|", "\\|")
    return text[0].upper() + text[1:]


def main(model_types):
    rows = listed_rows()
    for model_type in model_types or generic.CLASSES:
        with tempfile.TemporaryDirectory() as folder:
            outcome = outcome_of(model_type, folder)
        if outcome.faults:
            print(f"{model_type} is left out: {outcome.faults}", flush=True)
            rows.pop(model_type, None)
        else:
            rows[model_type] = row(model_type, outcome)
            print(rows[model_type], flush=True)
        table = "".join(f"{rows[name]}\n" for name in generic.CLASSES if name in rows)
        PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + HEADING + table)


if __name__ == "__main__":
    main(sys.argv[1:])
