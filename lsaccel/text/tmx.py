"""Read sentence pairs from a translation memory in TMX."""

from collections.abc import Iterator
from xml.etree import ElementTree

from lsaccel.errors import UserError
from lsaccel.text.reading import clean, open_bytes
from lsaccel.text.tables import Pair, Table

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# These hold the formatting codes of the original document, not text.
_CODES = {"bpt", "ept", "it", "ph", "ut"}


class TranslationMemory:
    """Each unit gives one pair, whatever other languages it has."""

    names_languages = True

    def __init__(self, table: Table) -> None:
        self._table = table
        self.description = f"the segments in {' and '.join(table.languages)}"

    def __iter__(self) -> Iterator[Pair]:
        return self._table.in_direction(self._units())

    def _units(self) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
        with open_bytes(self._table.path) as stream:
            body = ElementTree.Element("body")
            try:
                for event, element in ElementTree.iterparse(stream, ("start", "end")):
                    if event == "start":
                        element.tag = element.tag.rpartition("}")[2]  # some tools declare a namespace
                        body = element if element.tag == "body" else body
                    elif element.tag == "tu":
                        if variants := element.findall("tuv"):
                            yield tuple(map(_language, variants)), tuple(map(_sentence, variants))
                        body.clear()  # or the tree would grow with the file
            except (ElementTree.ParseError, ValueError, LookupError) as error:
                raise UserError(f"{self._table.path} is not readable XML: {error}") from None


def _language(variant: ElementTree.Element) -> str:
    return (variant.get(_XML_LANG) or variant.get("lang", "")).strip()  # `lang` is the attribute's name before TMX 1.3


def _sentence(variant: ElementTree.Element) -> str:
    return clean(" ".join(map(_text, variant.findall("seg"))))


def _text(element: ElementTree.Element) -> str:
    inner = (("" if child.tag in _CODES else _text(child)) + (child.tail or "") for child in element)
    return (element.text or "") + "".join(inner)
