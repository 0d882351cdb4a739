"""Three languages of six words each, which a tiny model learns to translate within a hundred updates."""

import atexit
import functools
import random
import shutil
import tempfile
from pathlib import Path

from lsaccel.text.prepare import prepare
from tests.support.fairseq_runs import run

WORDS = {
    "en": ["one", "two", "cat", "dog", "street", "summer"],
    "de": ["eins", "zwei", "Katze", "Hund", "Straße", "Sommer"],
    "fr": ["un", "deux", "chat", "chien", "rue", "été"],
}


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


@functools.cache
def multilingual_run():
    """A folder with `bin` and `checkpoints`, and the output of `lsaccel train`. Tests share it: do not write to it."""
    folder, pairs = Path(tempfile.mkdtemp(prefix="multilingual-")), ["en-de", "en-fr", "de-en"]
    atexit.register(shutil.rmtree, folder)
    for pair in pairs:
        write(folder / f"train.{pair}", pair.split("-"), 200, seed=0)
        write(folder / f"valid.{pair}", pair.split("-"), 12, seed=1)
    texts = {"trainpref": folder / "train", "validpref": folder / "valid"}
    prepare(lang_pairs=pairs, **texts, destdir=folder / "bin", vocab_size=90)
    model = ("--encoder-embed-dim", 32, "--encoder-ffn-embed-dim", 64, "--encoder-layers", 1, "--decoder-layers", 1)
    recipe = ("--max-update", 90, "--max-tokens", 200, "--lr", 0.01)
    return folder, run("lsaccel", "train", "bin", *model, *recipe, cwd=folder)
