"""Answers the items of `mirada convert`, each of which is a page."""

import asyncio

from mirada.batch.file_cache import FileCache, size_of
from mirada.batch.flow import MemoryBudget
from mirada.batch.records import Item, Row
from mirada.media.document.item import Document
from mirada.tasks.documents.converter import PageConverter
from mirada.tasks.documents.whole import open_document


class PageAnswerer:
    def __init__(self, converter: PageConverter, file_cache: FileCache) -> None:
        self._converter = converter
        self._file_cache = file_cache
        self._memory = MemoryBudget()
        self.max_in_flight = converter.pages_at_once

    async def answer(self, item: Item) -> Row:
        async with self._file_cache.opened(item.sources) as [(_, content)]:
            if isinstance(content, Document):
                page = await self._converter.convert(content, item.page or 1)
            else:
                async with self._memory.holding(size_of(content)):
                    picture = await asyncio.to_thread(open_document, content, self._file_cache.limits)
                    page = await self._converter.convert(picture, 1)
        fields = page.to_json() | {"document_warnings": page.document_warnings}
        return Row(text=page.answer, json=fields, error=page.error, warnings=page.warnings)
