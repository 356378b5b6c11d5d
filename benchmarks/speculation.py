"""Times decoding with and without drafts, in turns, and checks that the text is the same. Run it on a quiet machine."""

import argparse
import contextlib
import time
from statistics import median

from mirada import LLM, SamplingParams

CODE = """def load_users(path):
    users = []
    with open(path) as handle:
        for line in handle:
            name, email, age = line.strip().split(",")
            if int(age) >= 18:
                users.append({"name": name, "email": email, "age": int(age)})
    users.sort(key=lambda user: user["name"])
    return users


def count_domains(users):
    counts = {}
    for user in users:
        domain = user["email"].split("@")[1]
        counts[domain] = counts.get(domain, 0) + 1
    return counts
"""
LETTER = (
    "Dear Ms. Alvarez, thank you for you're letter of the third of March. We have looked into the late delivery of "
    "your order and found that the parcel was sent to are old warehouse by mistake. A replacement will leave tomorrow "
    "morning and should reach you before the end of the week. We have also refunded the cost of shipping to the card "
    "that you payed with. If anything else goes wrong, please call our office and ask for the manager on duty."
)
EDITS = [
    f"Here is some code:\n```python\n{CODE}```\nRewrite all of it, with the function load_users renamed to read_users.",
    f"Correct the spelling in this text, and keep everything else the same:\n\n{LETTER}",
]
FREE = [
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Explain how vaccines work to a twelve-year-old.",
    "What should I think about before adopting a dog?",
    "Describe the causes of the French Revolution.",
    "Give me some advice for my first job interview.",
    "How does a refrigerator keep food cold?",
    "Write an email that invites a colleague to a planning meeting.",
    "Why do leaves change colour in autumn?",
]
WORKLOADS = {"copy and edit": [[text] for text in EDITS], "free writing": [[text] for text in FREE], "batch": [FREE]}


def decode(llm: LLM, prompts: list[str]) -> tuple[float, list[list[int]]]:
    """Seconds after the first token, and the answers."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    llm.reset_prefix_cache()
    started = time.perf_counter()
    outputs = llm.chat(
        chats, SamplingParams(temperature=0, max_tokens=256 if len(prompts) == 1 else 128), use_tqdm=False
    )
    seconds = outputs[0].timings["decode_time"] if len(prompts) == 1 else time.perf_counter() - started
    return seconds, [output.outputs[0].token_ids for output in outputs]


def draft_counts(llm: LLM) -> list[int]:
    values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return [values[f"mirada:spec_decode_num_{name}_tokens"] for name in ("draft", "accepted")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--head", help="an EAGLE3 head for it")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    configs = {"plain": None, "ngram": {"method": "ngram"}}
    configs |= {"eagle3": {"method": "eagle3", "model": arguments.head}} if arguments.head else {}
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(LLM(arguments.model, speculative_config=c)) for name, c in configs.items()}
        for llm in engines.values():
            decode(llm, ["Count from 1 to 20, twice."])
        print(
            "| Workload | Method | Plain, tokens/s | Speed-up | Tokens a step | Drafts accepted |\n" + "|---" * 6 + "|"
        )
        for workload, calls in WORKLOADS.items():
            before = {name: draft_counts(engines[name]) for name in list(configs)[1:]}
            rounds = [dict.fromkeys(engines, 0.0) for _ in range(arguments.repeats)]
            for number, seconds in enumerate(rounds):
                tokens = 0
                for prompts in calls:
                    order = [*engines, *engines][number % len(engines) :][: len(engines)]  # each goes first in turn
                    results = {name: decode(engines[name], prompts) for name in order}
                    for name, (taken, answers) in results.items():
                        assert answers == results["plain"][1], f"{name} changed an answer"
                        seconds[name] += taken
                    tokens += sum(len(answer) - 1 for answer in results["plain"][1])
            for name, earlier in before.items():
                drafted, accepted = (
                    (a - b) / len(rounds) for a, b in zip(draft_counts(engines[name]), earlier, strict=True)
                )
                rate, ratio = (
                    median(tokens / one["plain"] for one in rounds),
                    median(one["plain"] / one[name] for one in rounds),
                )
                figures = (
                    f"{rate:.0f} | {ratio:.2f}x | {tokens / (tokens - accepted):.2f} | {accepted / max(drafted, 1):.0%}"
                )
                print(f"| {workload} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
