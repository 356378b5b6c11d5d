"""Turns an item that is about a document into one for each page."""

import dataclasses
from collections.abc import Iterator

from mirada.batch.job import blame
from mirada.batch.records import Input, Item
from mirada.core.errors import RequestError
from mirada.media.document import Document, chosen_pages


def by_page(given: Input, pages: str | None) -> Input:
    found: dict[str, list[int] | str] = {}  # the input is read twice, and a document is opened only the first time

    def count(item: Item) -> list[int]:
        documents = [content for _, content in given.shelf.open(item.sources) if isinstance(content, Document)]
        if len(documents) > 1:
            raise RequestError(f"--per-page takes one document in an item, and this has {len(documents)}")
        return chosen_pages(pages, len(documents[0].probe().sheets)) if documents else []

    def items() -> Iterator[Item]:
        for item in given.items():
            if item.id not in found:
                try:
                    found[item.id] = item.error or count(item)
                except Exception as error:
                    found[item.id] = blame(error)
            if isinstance(numbers := found[item.id], str):
                yield dataclasses.replace(item, error=numbers)
            elif numbers:
                yield from map(item.at_page, numbers)
            else:
                yield item

    return dataclasses.replace(given, items=items)
