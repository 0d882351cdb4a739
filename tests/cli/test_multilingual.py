"""A folder of several language pairs needs no task or tag flags, from `train` to `translate` and `export`."""

import re
import shutil

import pytest
import sacrebleu

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.multilingual import choose_direction
from lsaccel.languages import Multilingual, read_multilingual
from lsaccel.text.ensemble import load_ensemble
from lsaccel.text.translator import Translator
from tests.support.fairseq_runs import generate, run
from tests.support.word_for_word import WORDS, multilingual_run, sentences


@pytest.fixture(scope="module")
def folder():
    return multilingual_run()[0]


def translations(model, source, target, **options):
    translator = Translator(load_ensemble([model], languages=(source, target)), **options)
    return [line[0].text for batch in translator.translate(sentences(source, 12, seed=1)) for line in batch]


def test_it_trains_as_the_whole_step_and_scores_each_pair_as_translate_does():
    folder, result = multilingual_run()
    assert "path: model and loss run as one step" in result.stdout
    logged = {pair: scores for pair, *scores in re.findall(r"^  (\S+): BLEU (\S+), chrF (\S+)", result.stdout, re.M)}
    assert list(logged) == ["en-de", "en-fr", "de-en"]
    for pair, scores in logged.items():
        source, target = pair.split("-")
        found = translations(folder / "checkpoints/checkpoint_last.pt", source, target, beam=1)
        assert set(" ".join(found).split()) <= set(WORDS[target])
        wanted = [sentences(target, 12, seed=1)]
        assert scores == [
            f"{score(found, wanted).score:.2f}" for score in (sacrebleu.corpus_bleu, sacrebleu.corpus_chrf)
        ]


def test_two_ranks_add_up_to_the_same_scores(tmp_path):
    folder, alone = multilingual_run()
    start = ("--finetune-from-model", folder / "checkpoints/checkpoint_last.pt", "--lr", 0, "--max-update", 1)
    ranks = ("--distributed-backend", "gloo", "--ddp-backend", "legacy_ddp", "--max-tokens-valid", 90)
    together = run("lsaccel", "train", folder / "bin", *start, *ranks, cwd=tmp_path, ranks=2)
    scores = [re.findall(r"^  \S+: BLEU .*", each.stdout, re.M)[-3:] for each in (alone, together)]
    assert scores[0] == scores[1] != []


def test_an_exported_folder_needs_nothing_else(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "run")
    run("lsaccel", "export", "checkpoints/checkpoint_last.pt", "../model", "--folder", cwd=tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert read_multilingual(tmp_path / "model") == read_multilingual(folder / "bin")
    lines = "\n".join(sentences("en", 12, seed=1))
    result = run("lsaccel", "translate", tmp_path / "model", "-s", "English", "-t", "fra", stdin=lines)
    assert result.stdout.splitlines() == translations(folder / "checkpoints/checkpoint_last.pt", "en", "fr")


def test_fairseq_generate_takes_the_tags_from_the_checkpoint(folder):
    checkpoint = folder / "checkpoints/checkpoint_last.pt"
    line = (folder / "bin", checkpoint, "--user-dir", "lsaccel", "--gen-subset", "valid", "-s", "en")
    found = generate(*line, "-t", "fr", "--post-process", "sentencepiece").hypotheses
    assert [found[index][1] for index in range(12)] == translations(checkpoint, "en", "fr")
    assert "Pass --target-lang with one of de, en, fr" in generate(*line, check=False).stderr
    assert "other language tags" in generate(*line, "-t", "fr", "--decoder-langtok", check=False).stderr


def test_a_missing_or_unknown_language_is_an_error_that_lists_them():
    model = Multilingual(["de", "en", "fr"], ["de-en", "fr-en"])
    assert choose_direction(model, "it", "French", None) == ("fr", "en")
    with pytest.raises(UserError, match="from several languages. Pass --source-lang with one of de, fr"):
        choose_direction(model, "it", None, "en")
    with pytest.raises(UserError, match="does not translate into de. Pass --target-lang with one of en "):
        choose_direction(model, "it", "fr", "de")
