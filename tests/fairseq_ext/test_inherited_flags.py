"""Fine-tuning takes the architecture from the checkpoint, and refuses flags that contradict it."""

import pytest
import torch

from tests.support.fairseq_runs import JSON_LOG, TINY_RECIPE, generate, load_checkpoint, run, train

UNUSUAL = ("--activation-fn", "gelu", "--decoder-normalize-before", "--no-scale-embedding", "--share-all-embeddings")


@pytest.fixture(scope="module")
def pretrained(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    return folder / "checkpoint_last.pt", train(corpus, folder, *UNUSUAL).records("valid")[-1]["valid_loss"]


def fine_tune(corpus, checkpoint, folder, *flags):
    recipe = (*TINY_RECIPE, *JSON_LOG, "--criterion", "label_smoothed_cross_entropy", "--max-update", 1, "--lr", 0)
    start = ("--user-dir", "lsaccel", "--finetune-from-model", checkpoint, "--save-dir", folder)
    return run("train", corpus, *start, *recipe, *flags, check=False)


@pytest.mark.parametrize("flags", [[], ["--arch", "transformer", "--encoder-attention-heads", 2, "--dropout", 0.4]])
def test_the_model_is_the_checkpoints(corpus, pretrained, tmp_path, flags):
    checkpoint, loss = pretrained
    result = fine_tune(corpus, checkpoint, tmp_path, *flags)
    assert result.records("valid")[-1]["valid_loss"] == pytest.approx(loss, abs=1.1e-3), result.output
    assert load_checkpoint(tmp_path / "checkpoint_last.pt")["cfg"]["model"].dropout == (0.4 if flags else 0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--encoder-attention-heads 8", "with --encoder-attention-heads 2, but this run has 8"),
        ("--encoder-normalize-before", "without --encoder-normalize-before, but this run is with it"),
        ("--arch transformer_iwslt_de_en", "with --encoder-embed-dim 24, but this run has 512"),
    ],
)
def test_a_contradiction_is_refused(corpus, pretrained, tmp_path, flags, message):
    result = fine_tune(corpus, pretrained[0], tmp_path, *flags.split())
    assert result.returncode == 1 and message in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_folder_in_place_of_a_checkpoint_is_named(corpus, pretrained, tmp_path):
    assert "is not a checkpoint. Name a file" in fine_tune(corpus, pretrained[0].parent, tmp_path).stderr


def test_resuming_with_other_heads_is_refused(corpus, pretrained):
    flags = ("--user-dir", "lsaccel", *UNUSUAL, "--decoder-attention-heads", 4, "--max-update", 5)
    result = train(corpus, pretrained[0].parent, *flags, check=False)
    assert "with --decoder-attention-heads 2, but this run has 4" in result.stderr


def test_the_pretrained_run_is_not_resumed_in_place_of_fine_tuning(corpus, pretrained):
    checkpoint, _ = pretrained
    before = load_checkpoint(checkpoint)["model"]["decoder.layers.0.fc1.weight"]
    assert "a --save-dir of its own" in fine_tune(corpus, checkpoint, checkpoint.parent, "--max-update", 9).stderr
    assert torch.equal(load_checkpoint(checkpoint)["model"]["decoder.layers.0.fc1.weight"], before)


def test_a_length_penalty_that_overflows_is_named(corpus, pretrained):
    result = generate(corpus, pretrained[0], "--user-dir", "lsaccel", "--lenpen", 1000, check=False)
    assert "--lenpen must be a number from -12 to 12, not 1000" in result.stderr
