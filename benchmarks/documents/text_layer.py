"""Times the decoding of a PDF's pages with and without their text layers, and checks that the answers are the same.

The prompts are put in the prefix cache first, so that only decoding is timed. Run it on a quiet machine.
"""

import argparse
import time
from pathlib import Path

from mirada import LLM, SamplingParams
from mirada.core.outputs import CompletionOutput
from mirada.media.document.item import Document, chosen_pages

GREEDY = SamplingParams(temperature=0, max_tokens=3000)


def decode(llm: LLM, chats: list, params: list[SamplingParams]) -> tuple[float, list[CompletionOutput]]:
    started = time.perf_counter()
    outputs = llm.chat(chats, params, use_tqdm=False)
    return time.perf_counter() - started, [output.outputs[0] for output in outputs]


def compare(llm: LLM, label: str, chats: list, texts: list[str], wrong_text: str | None = None) -> None:
    decode(llm, chats, [GREEDY.clone(max_tokens=1)] * len(chats))
    plain_seconds, expected = decode(llm, chats, [GREEDY] * len(chats))

    def speed_up(predictions: list[str]) -> tuple[str, list[CompletionOutput]]:
        seconds, answers = decode(llm, chats, [GREEDY.clone(prediction=text) for text in predictions])
        assert [one.token_ids for one in answers] == [one.token_ids for one in expected], "an answer has changed"
        return f"{plain_seconds / seconds:.2f}x", answers

    right, answers = speed_up(texts)
    wrong = speed_up([wrong_text])[0] if wrong_text else ""
    tokens = sum(len(answer.token_ids) for answer in answers)
    share = sum(answer.accepted_prediction_tokens or 0 for answer in answers) / tokens
    print(f"| {label} | {tokens} | {share:.0%} | {tokens / plain_seconds:.0f} | {right} | {wrong} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdf", type=Path, help="such as the report.pdf that pages.py makes")
    parser.add_argument("--alone", default="1-4", help="the pages to time one by one")
    parser.add_argument("--together", nargs="*", default=["1-4", "1-8"], help="the pages of each batch")
    parser.add_argument("--model", default="ibm-granite/granite-docling-258M")
    parser.add_argument("--prompt", default="Convert this page to docling.")
    arguments = parser.parse_args()
    document = Document(arguments.pdf.read_bytes())
    count = len(document.probe().pages)

    def chat(page: int) -> list:
        return [{"role": "user", "content": [{"type": "file", "file": document.data, "pages": page}, arguments.prompt]}]

    print("| Pages | Tokens | From the text layer | Plain, tokens/s | With it | With another page's |")
    print("|---" * 6 + "|")
    with LLM(arguments.model) as llm:
        for page in chosen_pages(arguments.alone, count):
            compare(llm, str(page), [chat(page)], [document.text_layer(page)], document.text_layer(page % count + 1))
        for batch in arguments.together:
            pages = chosen_pages(batch, count)
            compare(llm, batch, list(map(chat, pages)), list(map(document.text_layer, pages)))


if __name__ == "__main__":
    main()
