"""Three languages of six words each, which a tiny model learns to translate within a hundred updates."""

import random

WORDS = {
    "en": ["one", "two", "cat", "dog", "street", "summer"],
    "de": ["eins", "zwei", "Katze", "Hund", "Straße", "Sommer"],
    "fr": ["un", "deux", "chat", "chien", "rue", "été"],
}
VOCAB_SIZE = 90  # which has a piece for every word


def sentences(language, count, seed):
    """The same seed gives the same meanings in every language."""
    rng = random.Random(seed)
    choices = (sorted(rng.sample(range(6), rng.randint(3, 5))) for _ in range(count))  # in one order, which is easier
    return [" ".join(WORDS[language][index] for index in choice) for choice in choices]


def write(prefix, languages, count, seed):
    for language in languages:
        lines = "".join(f"{sentence}\n" for sentence in sentences(language, count, seed))
        prefix.with_name(f"{prefix.name}.{language}").write_text(lines, encoding="utf-8")
    return prefix
