"""Turns an item that is about a document into one for each page."""

import dataclasses
from collections.abc import Iterator

from mirada.batch.job import blame
from mirada.batch.records import Input, Item
from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.media.document import chosen_pages, is_document, page_count
from mirada.media.sources import content_of


def by_page(given: Input, pages: str | None, limits: Limits) -> Input:
    found: dict[str, list[int] | str] = {}  # the input is read twice, and a document is opened only the first time

    def count(item: Item) -> list[int]:
        contents = (content_of(source, limits) for source in item.sources)
        documents = [content for content in contents if is_document(content, limits)]
        if len(documents) > 1:
            raise RequestError(f"--per-page takes one document in an item, and this has {len(documents)}")
        return chosen_pages(pages, page_count(documents[0], limits)) if documents else []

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
                yield from (dataclasses.replace(item, id=f"{item.id}#page={page}", page=page) for page in numbers)
            else:
                yield item

    return dataclasses.replace(given, items=items)
