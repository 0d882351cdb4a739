"""Recognise a language under any usual spelling (`en`, `eng`, `English`, `eng_Latn`), and record a folder's."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lsaccel.errors import UserError

if TYPE_CHECKING:
    from langcodes import Language

LANGUAGES_FILE = "languages.json"
_LONGEST_NAME = 40


@dataclasses.dataclass(frozen=True)
class Multilingual:
    """What marks a folder as multilingual. The fields are flags of fairseq's `translation_multi_simple_epoch`.

    fairseq appends a tag to the dictionary for each of `langs`, in that order, so the order fixes the tags' ids.
    """

    langs: list[str]
    lang_pairs: list[str]
    encoder_langtok: str | None = "tgt"  # the source begins with the tag of the language to write
    decoder_langtok: bool = False
    lang_tok_style: str = "multilingual"

    def write(self, folder: Path) -> None:
        (folder / LANGUAGES_FILE).write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", encoding="utf-8")


def read_multilingual(folder: Path) -> Multilingual | None:
    """The record of a data or model folder; None for a folder of one language pair, which has none."""
    path = folder / LANGUAGES_FILE
    if not path.is_file():
        return None
    try:
        return Multilingual(**json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Make the folder again") from None


@functools.lru_cache(maxsize=1024)
def parse_language(spelling: str) -> "Language | None":
    """The language that a tag or a name stands for, if any."""
    import langcodes

    if not spelling or len(spelling) > _LONGEST_NAME:
        return None
    if re.fullmatch(r"[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,8})*", spelling):
        tag = spelling.replace("_", "-")
        return langcodes.Language.get(tag).prefer_macrolanguage() if langcodes.tag_is_valid(tag) else None
    name = spelling.partition("(")[0].replace("_", " ").strip()
    # The library also finds a name at the start of a sentence, so the last word must add something.
    if not re.fullmatch(r"[^\d.!?。]+", name) or _named(name) == _named(name.rpartition(" ")[0]):
        return None
    return _named(spelling.replace("_", " "))


def _named(name: str) -> "Language | None":
    import langcodes

    try:
        return langcodes.find(name).prefer_macrolanguage() if name else None
    except LookupError:
        return None


def language_code(spelling: str) -> str:
    """The shortest code, such as `zh` for `zho_Hans`. A name that is no language stands for itself."""
    language = parse_language(spelling) or parse_language(re.split("[-_]", spelling)[0])
    return (language and language.language) or spelling.lower()


def same_language(first: str, second: str) -> bool:
    return closeness(first, second) > 0


def closeness(first: str, second: str) -> int:
    """From 0 for different languages, or scripts that are stated and differ, to 4 for the same spelling."""
    if first.lower().replace("_", "-") == second.lower().replace("_", "-"):
        return 4
    one, other = parse_language(first), parse_language(second)
    if one is None or other is None or one.language != other.language:
        return 0
    if one.script and other.script and one.script != other.script:
        return 0
    return 1 + (one.maximize().script == other.maximize().script) + (one.maximize() == other.maximize())


def closest(language: str, spellings: Sequence[str]) -> int | None:
    """The index of the one spelling that fits `language` best; None if none fits, or two fit equally."""
    scores = [closeness(language, spelling) for spelling in spellings]
    best = max(scores, default=0)
    return scores.index(best) if best and scores.count(best) == 1 else None
