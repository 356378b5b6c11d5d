"""Finds which rows of earlier runs still hold."""

from collections import defaultdict
from collections.abc import Iterable

from mirada.batch.output.captions import Captions
from mirada.batch.output.file import OutputFile
from mirada.batch.output.fingerprints import Fingerprints, sources_of
from mirada.batch.records import KEPT, Item, JobError, Json, split_id
from mirada.core.checks import show
from mirada.media.fetch.urls import is_web_url


class ResumePlan:
    """It changes no file."""

    def __init__(self, output: OutputFile, fingerprints: Fingerprints, captions: Captions | None, force: bool) -> None:
        self._output = output
        self._fingerprints = fingerprints
        self._captions = captions
        self._force = force
        self.ids: list[str] = []
        """The ids of all the input's items."""
        self.again: set[str] = set()
        """The rows to take out."""
        self.stale_captions: list[tuple[Item, int]] = []
        """The items whose answer is among those, each with the hash of that answer's text."""
        self._changed = 0
        self._adopted = 0
        self._from_urls = 0

    def check_settings(self, settings: Json) -> None:
        earlier = self._output.settings
        names = [name for name in settings | earlier if settings.get(name) != earlier.get(name)]
        if names and all(done.failed for done in self._output.done.values()):
            self.retry(also_cut=False)  # There is no answer that the new ones could be mixed up with.
        elif names:
            was, now = (show(source.get(names[0])) for source in (earlier, settings))
            self._refuse(f"was made with the {names[0]} {was}, not {now}", "keeps its rows and goes on")

    def retry(self, also_cut: bool) -> None:
        for name, done in self._output.done.items():
            if done.failed or (also_cut and done.finish_reason == "length"):
                self.again.add(name)

    def check_items(self, items: Iterable[Item], per_page: bool) -> None:
        # A document that has changed may have lost pages, whose rows no item names any more.
        pages: dict[str, list[int | None]] = defaultdict(list)
        for name in self._output.done if per_page else ():
            whole, page = split_id(name)
            pages[whole].append(page)
        for item in items:
            self.ids.append(item.id)
            if item.id in self._output.done and (item.id in self.again or self._is_stale(item)):
                self._take_out(item)
            for page in pages.pop(item.at_page(None).id, ()) if pages else ():
                other = item.at_page(page)
                if other.id not in self.again and self._has_other_files(other):
                    self._take_out(other)
        if not self.ids:
            raise JobError("the manifest has no rows")

    def notes(self) -> list[str]:
        counts = {
            "Rows that are taken out, since their files have changed": self._changed,
            "Rows without a fingerprint, which are taken to fit their files as they are now": self._adopted,
            "Rows about URLs, which are not fetched again to see whether they have changed": self._from_urls,
        }
        return [f"{what}: {count}." for what, count in counts.items() if count]

    def _take_out(self, item: Item) -> None:
        done = self._output.done[item.id]
        self.again.add(item.id)
        if self._captions and not done.failed and done.finish_reason != KEPT:
            self.stale_captions.append((item, done.text_hash))

    def _is_stale(self, item: Item) -> bool:
        done = self._output.done[item.id]
        if done.input_hash != item.hash:
            if not done.failed:
                self._refuse(f"has an answer to another prompt or file for {show(item.id)}", "asks such items again")
            return True
        if done.failed:
            return False
        if self._captions and not self._captions.exists(item):
            return True
        if done.finish_reason == KEPT:
            return self._captions is not None and self._captions.overwrite
        if self._has_other_files(item):
            return True
        if not done.fingerprint:
            self._adopt_fingerprint(item)
        if any(map(is_web_url, sources_of(item))):
            self._from_urls += 1
        return False

    def _adopt_fingerprint(self, item: Item) -> None:
        if fingerprint := self._fingerprints.take(item):
            self._output.adopt(item.id, fingerprint)
            self._adopted += 1

    def _has_other_files(self, item: Item) -> bool:
        done = self._output.done[item.id]
        changed = not done.failed and bool(self._fingerprints.changed(item, done.fingerprint))
        if changed:
            self._changed += 1
        return changed

    def _refuse(self, what: str, effect: str) -> None:
        if not self._force:
            raise JobError(f"{show(self._output.path.name)} {what}; choose another --output, or --force {effect}")
