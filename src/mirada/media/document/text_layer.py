"""A PDF page's own text, written as a reader of the page would write it: a prediction of a model's answer."""

import re
import unicodedata

_LIGATURE = re.compile("[\ufb00-\ufb06]")
# PDFium puts one of the first two in place of a hyphen that ends a line. The third is the soft hyphen.
_BROKEN_WORD = re.compile("[\x02\ufffe\xad](?:\r\n)?")
# granite-docling writes typographic quotes and dashes as a typewriter would.
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2022", "''\"\"--\xb7")
_NO_TEXT = re.compile("[\\s\x00-\x1f\ud800-\udfff\ufffd\uffff]+")


def running_text(extracted: str) -> str:
    """Joins lines and broken words, and spells ligatures out. The order stays that in which the file draws its text."""
    text = _BROKEN_WORD.sub("", extracted).translate(_PLAIN_MARKS)
    text = _LIGATURE.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    return _NO_TEXT.sub(" ", text).strip()
