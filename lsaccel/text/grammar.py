"""Synthetic English-German pairs from a small seeded grammar, so that the demo needs no download.

Word-for-word replacement does not translate them. German articles and adjectives agree with the noun's gender,
number and case; verbs agree with the subject; and the verb moves: second after a leading adverb, last after a modal
verb or in the perfect, and last in a subordinate clause.
"""

import random
from pathlib import Path
from typing import NamedTuple

from lsaccel.text.tables import Pair


class _Noun(NamedTuple):
    english: Pair  # singular, plural
    german: Pair
    gender: int


class _Verb(NamedTuple):
    english: Pair  # third person singular; plural, which is also the infinitive
    german: Pair
    participle: Pair = ("", "")  # English, German


_MASCULINE, _FEMININE, _NEUTER, _PLURAL = range(4)


def _nouns(gender: int, entries: str) -> list[_Noun]:
    return [_Noun((a, b), (c, d), gender) for a, b, c, d in map(str.split, entries.split(","))]


_BEINGS = [
    *_nouns(_MASCULINE, "man men Mann Männer, dog dogs Hund Hunde, king kings König Könige, bird birds Vogel Vögel"),
    *_nouns(_FEMININE, "woman women Frau Frauen, cat cats Katze Katzen, aunt aunts Tante Tanten, cow cows Kuh Kühe"),
    *_nouns(_NEUTER, "child children Kind Kinder, horse horses Pferd Pferde, chicken chickens Huhn Hühner"),
]
_THINGS = [
    *_nouns(_MASCULINE, "table tables Tisch Tische, ball balls Ball Bälle, tree trees Baum Bäume, hat hats Hut Hüte"),
    *_nouns(_FEMININE, "door doors Tür Türen, flower flowers Blume Blumen, lamp lamps Lampe Lampen"),
    *_nouns(_NEUTER, "book books Buch Bücher, house houses Haus Häuser, picture pictures Bild Bilder"),
]
_ADJECTIVES = [
    ("small", "klein"),
    ("big", "groß"),
    ("old", "alt"),
    ("beautiful", "schön"),
    ("good", "gut"),
    ("grey", "grau"),
    ("strange", "seltsam"),
    ("famous", "berühmt"),
]
_VERBS = [
    _Verb(("sees", "see"), ("sieht", "sehen"), ("seen", "gesehen")),
    _Verb(("finds", "find"), ("findet", "finden"), ("found", "gefunden")),
    _Verb(("buys", "buy"), ("kauft", "kaufen"), ("bought", "gekauft")),
    _Verb(("paints", "paint"), ("malt", "malen"), ("painted", "gemalt")),
    _Verb(("carries", "carry"), ("trägt", "tragen"), ("carried", "getragen")),
    _Verb(("washes", "wash"), ("wäscht", "waschen"), ("washed", "gewaschen")),
    _Verb(("fetches", "fetch"), ("holt", "holen"), ("fetched", "geholt")),
    _Verb(("hides", "hide"), ("versteckt", "verstecken"), ("hidden", "versteckt")),
]
_PERFECT = _Verb(("has", "have"), ("hat", "haben"))
_MODALS = [
    _Verb(("can", "can"), ("kann", "können")),
    _Verb(("must", "must"), ("muss", "müssen")),
    _Verb(("will", "will"), ("wird", "werden")),
]
_ADVERBS = [("today", "heute"), ("now", "jetzt"), ("perhaps", "vielleicht"), ("unfortunately", "leider")]
_OPENINGS = [("I know that", "ich weiß, dass"), ("we hope that", "wir hoffen, dass"), ("she asks if", "sie fragt, ob")]

# The German article and adjective ending for masculine, feminine, neuter and plural; only the masculine has
# a separate accusative.
_DETERMINERS = {
    "the": (("der", "e"), ("die", "e"), ("das", "e"), ("die", "en")),
    "my": (("mein", "er"), ("meine", "e"), ("mein", "es"), ("meine", "en")),
    "a": (("ein", "er"), ("eine", "e"), ("ein", "es"), ("", "e")),
}
_MASCULINE_ACCUSATIVE = {"the": ("den", "en"), "my": ("meinen", "en"), "a": ("einen", "en")}


def synthetic_pairs(count: int, seed: int) -> list[Pair]:
    """`count` English-German pairs, no two alike."""
    generator = random.Random(seed)
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        english, german = _sentence(generator)
        pairs[english] = german
    return list(pairs.items())


def write_synthetic_corpus(folder: Path, sizes: dict[str, int], seed: int) -> None:
    """Write `<split>.en` and `<split>.de` for each split. No sentence is in two of them."""
    folder.mkdir(parents=True, exist_ok=True)
    pairs = synthetic_pairs(sum(sizes.values()), seed)
    for split, size in sizes.items():
        chosen, pairs = pairs[:size], pairs[size:]
        for side, language in enumerate(("en", "de")):
            (folder / f"{split}.{language}").write_text("".join(f"{pair[side]}\n" for pair in chosen), encoding="utf-8")


def _sentence(generator: random.Random) -> Pair:
    plural = generator.random() < 0.4
    subject = _noun_phrase(generator, generator.choice(_BEINGS), plural, accusative=False)
    thing = _noun_phrase(generator, generator.choice(_BEINGS + _THINGS), generator.random() < 0.4, accusative=True)
    finite, nonfinite = _verbs(generator, plural)

    english = [subject[0], finite[0], nonfinite[0], thing[0]]
    form = generator.choice(["statement", "adverb", "subordinate", "question" if nonfinite[0] else "statement"])
    if form == "statement":
        return _join(english, "."), _join([subject[1], finite[1], thing[1], nonfinite[1]], ".")
    inverted = [finite[1], subject[1], thing[1], nonfinite[1]]
    if form == "question":
        return _join([finite[0], subject[0], nonfinite[0], thing[0]], "?"), _join(inverted, "?")
    if form == "adverb":
        adverb = generator.choice(_ADVERBS)
        return _join([adverb[0], *english], "."), _join([adverb[1], *inverted], ".")
    opening = generator.choice(_OPENINGS)
    return _join([opening[0], *english], "."), _join([opening[1], subject[1], thing[1], nonfinite[1], finite[1]], ".")


def _verbs(generator: random.Random, plural: bool) -> tuple[Pair, Pair]:
    """The verb that agrees with the subject, and the participle or infinitive that goes with it, if any."""
    verb = generator.choice(_VERBS)
    finite, nonfinite = generator.choice(
        [
            (verb, ("", "")),
            (_PERFECT, verb.participle),
            (generator.choice(_MODALS), (verb.english[1], verb.german[1])),
        ]
    )
    return (finite.english[plural], finite.german[plural]), nonfinite


def _noun_phrase(generator: random.Random, noun: _Noun, plural: bool, accusative: bool) -> Pair:
    determiner = generator.choice(list(_DETERMINERS))
    agreement = _PLURAL if plural else noun.gender
    article, ending = _DETERMINERS[determiner][agreement]
    if accusative and agreement == _MASCULINE:
        article, ending = _MASCULINE_ACCUSATIVE[determiner]
    english, german = noun.english[plural], noun.german[plural]
    if generator.random() < 0.5:
        adjective = generator.choice(_ADJECTIVES)
        english, german = f"{adjective[0]} {english}", f"{adjective[1]}{ending} {german}"
    if not article:
        return english, german
    if determiner == "a" and english[0] in "aeiou":
        determiner = "an"
    return f"{determiner} {english}", f"{article} {german}"


def _join(words: list[str], mark: str) -> str:
    text = " ".join(filter(None, words))
    return text[0].upper() + text[1:] + mark
