"""`--eval-bleu` scores decoded text with the target language's tokenizer, as `lsaccel translate` does."""

import random
import re

import pytest
import sacrebleu
from fairseq.data import Dictionary
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from lsaccel.fairseq_ext.generation.bleu import _subword_scheme
from lsaccel.text.reading import read_lines
from tests.support.fairseq_runs import run, train

WORDS = {"one": "一", "two": "二", "three": "三", "cat": "猫", "dog": "狗", "water": "水"}


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    """A model that has half learnt to write Chinese. Only the references have a €, so it is spelled in byte pieces."""
    folder, rng = tmp_path_factory.mktemp("chinese"), random.Random(0)
    for split, count in (("train", 400), ("valid", 20)):
        sentences = [rng.sample(list(WORDS), rng.randint(4, 6)) for _ in range(count)]
        endings = ["€" * (split == "valid" and index % 4 == 0) for index in range(count)]
        targets = ("".join(map(WORDS.get, words)) + end for words, end in zip(sentences, endings, strict=True))
        (folder / f"{split}.en").write_text("".join(" ".join(words) + "\n" for words in sentences))
        (folder / f"{split}.zh").write_text("".join(f"{line}\n" for line in targets), encoding="utf-8")
    SentencePieceTrainer.train(
        sentence_iterator=iter([*WORDS, *WORDS.values(), *(f"x {each}{each}" for each in WORDS.values())]),
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=305,
        byte_fallback=True,
        minloglevel=2,
    )
    pieces = SentencePieceProcessor(str(folder / "pieces.model"))
    for name in ("train.en", "train.zh", "valid.en", "valid.zh"):
        split = pieces.encode(list(read_lines(folder / name)), out_type=str)
        (folder / f"split.{name}").write_text("".join(" ".join(line) + "\n" for line in split), encoding="utf-8")
    (folder / "dict").write_text(
        "".join(f"{pieces.id_to_piece(index)} 1\n" for index in range(3, len(pieces))), "utf-8"
    )
    texts = ("--trainpref", folder / "split.train", "--validpref", folder / "split.valid", "--srcdict", folder / "dict")
    run("preprocess", "-s", "en", "-t", "zh", *texts, "--joined-dictionary", "--destdir", folder / "bin")
    (folder / "pieces.model").rename(folder / "bin/sentencepiece.model")
    recipe = ("--lr", 0.01, "--max-update", 80, "--max-tokens", 400, "--max-tokens-valid", 100, "--save-interval", 99)
    scoring = ("--eval-bleu", "--eval-bleu-args", '{"beam": 2, "chrf": true}', "--validate-interval", 99)
    return folder, train(folder / "bin", folder / "run", "--user-dir", "lsaccel", *recipe, *scoring).records("valid")[
        -1
    ]


def test_validation_gives_the_scores_of_translate(chinese):
    folder, logged = chinese
    files = (folder / "valid.en", "--reference", folder / "valid.zh", "--output", folder / "out")
    report = run("lsaccel", "translate", folder / "run", *files, "--beam", 2).stdout
    translations, references = (list(read_lines(folder / name)) for name in ("out", "valid.zh"))
    bleu = sacrebleu.corpus_bleu(translations, [references], tokenize="zh").score
    assert 5 < bleu < 100 and sacrebleu.corpus_bleu(translations, [references]).score == 0
    assert logged["valid_bleu"] == round(bleu, 2) == float(re.search(r"^BLEU = (\S+)", report, re.M)[1])
    assert logged["valid_chrf"] == round(sacrebleu.corpus_chrf(translations, [references]).score, 2)


def test_fairseq_validate_gives_the_same_and_needs_no_task(chinese):
    folder, logged = chinese
    model = ("--path", folder / "run/checkpoint_last.pt", "--user-dir", "lsaccel")
    result = run("validate", folder / "bin", *model, "--max-tokens", 400, "--log-format", "json", "--num-workers", 0)
    assert result.records("valid")[-1]["valid_bleu"] == logged["valid_bleu"]


def test_fairseq_generate_prints_characters(chinese):
    folder, _ = chinese
    flags = ("--path", folder / "run/checkpoint_last.pt", "--gen-subset", "valid", "--beam", 1, "--num-workers", 0)
    printed = run("generate", folder / "bin", *flags, "--post-process", "sentencepiece", "--max-len-b", 9).stdout
    assert sorted(re.findall(r"^T-\d+\t(.*)", printed, re.M)) == sorted(read_lines(folder / "valid.zh"))


@pytest.mark.parametrize(
    ("symbols", "named", "scheme"),
    [
        ("▁a ▁b c", None, "sentencepiece"),
        ("▁a ▁b c", "@@ ", "sentencepiece"),  # the flag without a value
        ("a@@ b@@ c", None, "@@ "),
        ("a b c", None, None),
        ("▁a ▁b c", "none", "none"),
    ],
)
def test_the_dictionary_says_how_subwords_are_joined(symbols, named, scheme):
    dictionary = Dictionary()
    dictionary.encode_line(symbols)
    assert _subword_scheme(dictionary, named) == scheme
