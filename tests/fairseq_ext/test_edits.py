"""Whatever a user has changed in fairseq runs, and what they have not changed stays fused."""

import json
import shutil
from pathlib import Path

import fairseq
import pytest

from tests.fairseq_ext.models import FUSED, compare_training, said
from tests.fairseq_ext.trainer_runs import distance, script, weights
from tests.support.fairseq_runs import train

ROOT = f"sys.path.append({str(Path(__file__).parents[2])!r})\n"
EDIT = """
import os
from fairseq import modules, tasks, utils
from tests.support.mutation import edited
edit = edited({}, os.getcwd(), {!r})
edit.__enter__()
"""
HALVED_CLIPPING = """
from fairseq import utils
stock = utils.clip_grad_norm_
utils.clip_grad_norm_ = lambda parameters, limit, *rest: stock(parameters, limit / 2, *rest) / 2
"""
# The change, what the log says of it, and a part that stays fused.
CHANGES = {
    "task": (
        EDIT.format(
            "tasks.FairseqTask.train_step", "criterion = lambda *a, c=criterion: (1e-3 * (r := c(*a))[0], *r[1:])"
        ),
        "FairseqTask.train_step was edited",
        "model: fused (4 of 4 layers)",
    ),
    "activation": (EDIT.format("modules.gelu", "x = x + 1"), "gelu.gelu was edited", "optimizer: fused"),
    "encoder layer": (
        EDIT.format("modules.transformer_layer.TransformerEncoderLayerBase.forward", "x = self.fc2(self.fc1(x))"),
        "TransformerEncoderLayerBase.forward was edited",
        "model: fused (2 of 4 layers",
    ),
    "clipping": (HALVED_CLIPPING, "fairseq.utils.clip_grad_norm_ was patched", "model and loss run as one step"),
}
SEARCH = ("--eval-bleu", "--eval-bleu-args", '{"beam": 2, "max_len_b": 3, "no_repeat_ngram_size": 2}')


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_gives_stocks_run_and_the_rest_stays_fused(name, corpus, tmp_path):
    change, named, kept = CHANGES[name]
    log = said(compare_training(corpus, tmp_path, "--activation-fn", "gelu", "--clip-norm", 1, prelude=ROOT + change))
    assert named in log and kept in log


def test_every_change_acts(corpus, tmp_path):
    prelude = ROOT + "from tests.fairseq_ext.mutated_runs import main"
    sizes = ("--encoder-layers", 1, "--decoder-layers", 1, "--max-update", 1, "--max-tokens", 400)
    flags = (*sizes, *SEARCH, "--label-smoothing", 0.1, "--clip-norm", 1, "--activation-fn", "gelu")
    skipped, tried = json.loads(train(corpus, tmp_path, *flags, prelude=prelude, timeout=900).stdout.splitlines()[-1])
    assert skipped == {} and tried > 60


@pytest.fixture
def checkout(tmp_path):
    unneeded = shutil.ignore_patterns("examples", "*.cpp")
    return shutil.copytree(Path(fairseq.__file__).parent, tmp_path / "checkout" / "fairseq", ignore=unneeded)


def train_from(checkout, *arguments, **options):
    return train(
        *arguments,
        *FUSED,
        *SEARCH,
        env={"PYTHONPATH": f"{checkout.parent}:{Path(__file__).parents[2]}"},
        fresh=True,
        **options,
    )


def test_a_fork_that_only_adds_files_and_comments_keeps_its_speed(checkout, corpus, tmp_path):
    (checkout / "version.py").write_text('__version__ = "1.0.0a0+fork"\n')
    (checkout / "modules" / "adapter.py").write_text("WIDTH = 8\n")
    for name in ("modules/transformer_layer.py", "modules/multihead_attention.py", "trainer.py", "optim/adam.py"):
        text = (checkout / name).read_text().replace('"""\n', '"""\n\n# A note.\n').replace("Args:", "Arguments:")
        (checkout / name).write_text(f"# My copy.\n{text}\n\ndef unused():\n    return 1\n")
    run = train_from(
        checkout, corpus, tmp_path, "--max-update", 1, "--bf16", prelude="import fairseq; print(fairseq.__version__)"
    )
    assert "1.0.0a0+fork" in run.stdout and "in the background" in run.output
    assert "optimizer: fused" in said(run) and "model and loss run as one step" in said(run)
    assert not any(word in said(run) for word in ("left as stock", "edited", "patched", "own loop"))


def test_a_fork_that_lacks_what_the_plug_in_needs_gets_one_line(corpus, tmp_path):
    prelude = "import fairseq.models.bart\nfairseq.__version__ = '0.10.2'\ndel fairseq.models.bart.BARTModel"
    run = train(corpus, tmp_path, *FUSED, prelude=prelude, check=False, fresh=True)
    assert run.returncode and "Traceback" not in run.output
    assert "this fairseq 0.10.2 differs: cannot import name 'BARTModel'" in run.stderr.splitlines()[-1]


LATE = """
    from fairseq.optim import adam

    @around(Trainer, "set_num_updates")
    def _(advance, trainer, count):
        advance(trainer, count)
        if count == 2:
            {}
"""


def test_a_step_that_is_set_on_the_optimizer_in_mid_run_acts(corpus, tmp_path):
    late = script(LATE.format("trainer.optimizer.step = lambda *args, **kwargs: None"))
    for name, flags in (("own", FUSED), ("stock", ())):
        train(corpus, tmp_path / name, *flags, "--max-update", 4, prelude=late)
    assert distance(weights(tmp_path / "own"), weights(tmp_path / "stock")) < 1e-4


def test_a_patch_of_the_optimizers_class_in_mid_run_stops_it(corpus, tmp_path):
    late = script(LATE.format("adam.Adam.step = lambda *args, **kwargs: None"))
    run = train(corpus, tmp_path, *FUSED, "--max-update", 4, prelude=late, check=False)
    assert run.returncode and len(run.updates) == 2
    assert "Adam.step was patched after the optimizer was fused" in run.stderr
