"""An exported model translates in transformers and in CTranslate2 as it does in `lsaccel translate`."""

import functools
import re
import unicodedata

import pytest
import torch
import transformers

from lsaccel.cli.main import main
from lsaccel.hf_ext import Seq2SeqTrainer
from lsaccel.text.ensemble import load_ensemble
from lsaccel.text.prepare import prepare
from lsaccel.text.translator import Translator
from tests.support import word_for_word
from tests.support.fairseq_runs import load_checkpoint, train

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

PRE_NORM = ("--encoder-normalize-before", "--decoder-normalize-before")
LIKE_BART = ("--layernorm-embedding", "--encoder-learned-pos", "--decoder-learned-pos", "--activation-fn", "gelu")
MODELS = {
    "m2m_100": (*PRE_NORM, "--share-decoder-input-output-embed"),
    "fsmt": ("--share-all-embeddings", "--decoder-attention-heads", 4),
    "bart": (*LIKE_BART, "--share-all-embeddings", "--no-scale-embedding"),
    "mbart": (*LIKE_BART, *PRE_NORM),
}
FORMATS = ("transformers", "ctranslate2")
SOURCES, TARGETS = (word_for_word.sentences(language, 8, seed=1) for language in ("fr", "de"))
UNTIDY = unicodedata.normalize("NFD", " un\u00a0chat\t été ")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trains the model of a type once, and gives its checkpoint and its validation loss in nats."""
    folder = tmp_path_factory.mktemp("formats")
    splits = {"trainpref": ("train", 200, 0), "validpref": ("valid", 8, 1)}
    texts = {key: word_for_word.write(folder / name, ("fr", "de"), *rest) for key, (name, *rest) in splits.items()}
    prepare(source_lang="fr", target_lang="de", **texts, destdir=folder / "bin", vocab_size=70)

    @functools.cache
    def of_type(name):
        recipe = ("--max-update", 25, "--lr", 0.01, "--save-interval", 99, "--validate-interval", 99)
        result = train(folder / "bin", folder / name, *MODELS[name], *recipe)
        return folder / name / "checkpoint_last.pt", result.records("valid")[-1]["valid_nll_loss"] * 0.693147

    return of_type


def export(checkpoint, folder, format):
    return main(["export", str(checkpoint), str(folder), "--format", format])


def ours(checkpoint, sentences, languages=(None, None)):
    translator = Translator(load_ensemble([checkpoint], languages=languages))
    return [line[0].text for batch in translator.translate(sentences) for line in batch]


def by_the_readme(folder, monkeypatch):
    """The function in the folder's README, which knows nothing of lsaccel."""
    program = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert "lsaccel" not in program and not list(folder.glob("*.py"))
    monkeypatch.chdir(folder)
    exec(program, names := {})
    return names["translate"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model_type", MODELS)
def test_the_translations_are_the_same(trained, model_type, format, tmp_path, monkeypatch):
    checkpoint, _ = trained(model_type)
    assert export(checkpoint, tmp_path / "out", format) == 0
    wanted = ours(checkpoint, [*SOURCES, UNTIDY])
    assert len(set(wanted)) > 2
    assert by_the_readme(tmp_path / "out", monkeypatch)([*SOURCES, UNTIDY]) == wanted


@pytest.mark.parametrize("format", FORMATS)
def test_a_multilingual_model_writes_the_language_of_its_tag(format, tmp_path, monkeypatch):
    checkpoint = word_for_word.multilingual_run()[0] / "checkpoints/checkpoint_last.pt"
    assert export(checkpoint, tmp_path / "out", format) == 0
    translate, english = by_the_readme(tmp_path / "out", monkeypatch), word_for_word.sentences("en", 8, seed=1)
    for target in ("de", "fr"):
        assert translate(english, "en", target) == ours(checkpoint, english, ("en", target))
    with pytest.raises(KeyError):
        translate(english, "en", "it")


@pytest.mark.parametrize("model_type", MODELS)
def test_the_trainer_starts_from_fairseqs_loss_and_saves_what_it_learnt(trained, model_type, tmp_path):
    checkpoint, loss = trained(model_type)
    export(checkpoint, tmp_path / "out", "transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    rows = [tokenizer(source, text_target=target) for source, target in zip(SOURCES, TARGETS, strict=True)]

    def trainer(folder, collator_has_model=True):
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        assert model.config.model_type == model_type
        settings = {"max_steps": 5, "learning_rate": 2e-3, "use_cpu": True, "save_strategy": "no"}
        arguments = transformers.Seq2SeqTrainingArguments(tmp_path / "run", **settings)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, model if collator_has_model else None)
        return Seq2SeqTrainer(model, arguments, collator, rows, rows)

    first = trainer(tmp_path / "out")
    assert first.evaluate()["eval_loss"] == pytest.approx(loss, abs=1e-3)
    first.train()
    first.save_model(tmp_path / "tuned")
    tuned = first.evaluate()["eval_loss"]
    assert tuned < loss - 0.01
    assert trainer(tmp_path / "tuned", collator_has_model=False).evaluate()["eval_loss"] == pytest.approx(
        tuned, abs=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "format", "reason"),
    [
        ({"decoder_normalize_before": True, "no_decoder_final_norm": True}, "transformers", "normalize-before differ"),
        ({"activation_fn": "linear"}, "ctranslate2", "--activation-fn linear, which CTranslate2 lacks"),
        ({"cross_self_attention": True}, "ctranslate2", "--cross-self-attention, which the format lacks"),
    ],
)
def test_what_a_format_cannot_express_is_refused(trained, settings, format, reason, tmp_path, capsys):
    state = load_checkpoint(trained("fsmt")[0])
    vars(state["cfg"]["model"]).update(settings)
    torch.save(state, tmp_path / "odd.pt")
    assert export(tmp_path / "odd.pt", tmp_path / "out", format) == 1
    assert reason in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["odd.pt"]
