"""The benchmark's sentences: a prepared folder, raw text, or seeded ones with the lengths of news."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from lsaccel.errors import UserError

SIDES = ("source", "target")
_SPECIALS = 4  # fairseq's dictionary files leave out <s>, <pad>, </s> and <unk>
_END = 2
_SEEDED_REPEATS = 32  # fairseq sorts by length, so that a large corpus has little padding


class Corpus(NamedTuple):
    stems: tuple[Path, Path]  # of each side's .bin and .idx
    vocabulary: int
    description: str


def seeded_corpus(folder: Path, vocabulary: int, pairs: int) -> Corpus:
    """Zipf-distributed tokens in sentences that average 27 and 29 tokens, with a long tail."""
    import numpy as np  # not at the top, since `--help` does without it

    from lsaccel.text.binary import DatasetWriter

    if vocabulary <= _SPECIALS:
        raise UserError(f"--vocab-size must be more than {_SPECIALS}, the number of special tokens")
    generator = np.random.default_rng(1)
    source = generator.gamma(3.4, 26 / 3.4, pairs)
    target = source * generator.normal(28 / 26, 0.17, pairs)
    folder.mkdir(parents=True)
    for side, lengths in zip(SIDES, (source, target), strict=True):
        ends = (lengths.round().clip(1, 200).astype(int) + 1).cumsum()
        ranks = np.exp(generator.uniform(0, np.log(vocabulary - _SPECIALS + 1), ends[-1]))
        tokens = ranks.astype(int) + _SPECIALS - 1
        tokens[ends - 1] = _END
        writer = DatasetWriter(folder / side, vocabulary)
        writer.add([sentence.tolist() for sentence in np.split(tokens, ends[:-1])])
        writer.finish(_SEEDED_REPEATS)
    return Corpus((folder / SIDES[0], folder / SIDES[1]), vocabulary, "seeded sentences with news-like lengths")


def prepared_corpus(folder: Path, languages: tuple[str, str] | None = None) -> Corpus:
    """A folder from `lsaccel prepare` or `fairseq-preprocess`."""
    directions = [
        (source, target)
        for name in sorted({path.name.split(".")[1] for path in folder.glob("train.*.*.idx")})
        for source, target in ((name[:cut], name[cut + 1 :]) for cut, letter in enumerate(name) if letter == "-")
        if all(
            (folder / f"train.{name}.{side}.{kind}").is_file() for side in (source, target) for kind in ("idx", "bin")
        )
    ]
    found = [pair for pair in directions if languages is None or set(pair) == set(languages)]
    if not found:
        source, target = languages or ("SOURCE", "TARGET")
        raise UserError(f"{folder} does not hold train.{source}-{target}.*.bin and .idx for both languages")
    if languages is None and len(found) > 1:
        raise UserError(f"{folder} holds several language pairs. Choose one with --source-lang and --target-lang")
    pair, languages = "-".join(found[0]), languages or found[0]
    entries = max(len((folder / f"dict.{language}.txt").read_bytes().splitlines()) for language in languages)
    stems = [folder.resolve() / f"train.{pair}.{language}" for language in languages]
    return Corpus((stems[0], stems[1]), entries + _SPECIALS, f"{folder.resolve().name} ({'-'.join(languages)})")


def raw_corpus(folder: Path, languages: tuple[str, str], into: Path, vocabulary: int) -> Corpus:
    from lsaccel.text.prepare import prepare

    source, target = languages
    prepare(source_lang=source, target_lang=target, vocab_size=vocabulary, trainpref=folder / "train", destdir=into)
    return prepared_corpus(into, languages)._replace(description=f"{folder.resolve().name} ({source}-{target})")


def repeated(corpus: Corpus, times: int, scratch: Path) -> Corpus:
    from lsaccel.text.binary import DatasetWriter, read_dataset

    stems = (scratch / SIDES[0], scratch / SIDES[1])
    for original, stem in zip(corpus.stems, stems, strict=True):
        (tokens, starts), writer = read_dataset(original), DatasetWriter(stem, corpus.vocabulary)
        writer.add_joined(tokens, starts[1:] - starts[:-1])
        writer.finish(times)
    return Corpus(stems, corpus.vocabulary, f"{corpus.description}, repeated {times} times")


def with_vocabulary(corpus: Corpus, vocabulary: int, scratch: Path) -> Path:
    """A fairseq folder of the corpus's ids, under one dictionary of that many entries. Only its size matters."""
    if vocabulary < corpus.vocabulary:
        raise UserError(f"--vocab-size {vocabulary} is too small for this corpus, which has {corpus.vocabulary} tokens")
    folder = scratch / f"vocabulary-{vocabulary}"
    folder.mkdir()
    dictionary = "".join(f"t{index} 1\n" for index in range(_SPECIALS, vocabulary))
    for side, stem in zip(SIDES, corpus.stems, strict=True):
        (folder / f"dict.{side}.txt").write_text(dictionary)
        for kind in ("bin", "idx"):
            Path(f"{stem_in(folder, side)}.{kind}").symlink_to(f"{stem}.{kind}")
    return folder


def stem_in(folder: Path, side: str) -> Path:
    return folder / f"train.{'-'.join(SIDES)}.{side}"
