"""Turns an item that is about a document into one for each page."""

import dataclasses
from collections.abc import Iterator

from mirada.batch.job import item_error
from mirada.batch.records import Input, Item
from mirada.core.errors import RequestError
from mirada.media.document.item import Document, chosen_pages


def by_page(job_input: Input, pages: str | None) -> Input:
    found: dict[str, list[int] | str] = {}  # The input is read twice, and a document is opened only the first time.

    def count(item: Item) -> list[int]:
        documents = [content for _, content in job_input.file_cache.open(item.sources) if isinstance(content, Document)]
        if len(documents) > 1:
            raise RequestError(f"--per-page takes one document in an item, and this has {len(documents)}")
        return chosen_pages(pages, len(documents[0].probe().pages)) if documents else []

    def items() -> Iterator[Item]:
        for item in job_input.items():
            if item.id not in found:
                try:
                    found[item.id] = item.error or count(item)
                except Exception as error:
                    found[item.id] = item_error(error)
            numbers = found[item.id]
            if isinstance(numbers, str):
                yield dataclasses.replace(item, error=numbers)
            elif numbers:
                yield from map(item.at_page, numbers)
            else:
                yield item

    return dataclasses.replace(job_input, items=items)
