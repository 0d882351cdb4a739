"""The runs that are compared, as flags of `fairseq-train`."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

USUAL, TUNED, MUON = "usual Adam", "tuned Adam", "Muon"
SEEDS = (1, 2, 3)

_MODEL = "--arch transformer_iwslt_de_en --share-all-embeddings --encoder-normalize-before --decoder-normalize-before"
_SHARED = (
    "--criterion label_smoothed_cross_entropy --label-smoothing 0.1 --adam-betas (0.9,0.98) --clip-norm 1 "
    "--max-tokens 4096 --distributed-world-size 1 --no-save --disable-validation --log-format simple"
)
_SCORING = '--eval-bleu --eval-bleu-args {"beam":4} --max-tokens-valid 16384'


class Recipe(NamedTuple):
    name: str
    updates: int
    rate: float


class Corpus(NamedTuple):
    dropout: float
    recipes: tuple[Recipe, ...]


# By the name of the corpus's folder. Each has 8,000 joint pieces.
CORPORA = {
    "tatoeba": Corpus(0.2, (Recipe(USUAL, 6000, 5e-4), Recipe(TUNED, 4000, 1e-3), Recipe(MUON, 2500, 4e-3))),
    "multi30k": Corpus(0.3, (Recipe(USUAL, 3000, 5e-4), Recipe(TUNED, 1500, 1e-3), Recipe(MUON, 1400, 4e-3))),
}


class Run(NamedTuple):
    corpus: str
    data: Path  # from `lsaccel prepare`, with a validation and a test set
    recipe: Recipe
    seed: int
    fused: bool = True  # stock fairseq is only timed: it would need the same updates
    more_flags: tuple[str, ...] = ()

    def flags(self, on_gpu: bool) -> list[str]:
        name, updates, rate = self.recipe
        if name == USUAL:
            optimizer = "adam --weight-decay 1e-4 --lr-scheduler inverse_sqrt --warmup-updates 1000"
        else:
            kind, warm_up = ("muon", updates // 10) if name == MUON else ("adam", updates // 5)
            schedule = f"polynomial_decay --warmup-updates {warm_up} --total-num-update {updates}"
            optimizer = f"{kind} --weight-decay 0.1 --lr-scheduler {schedule}"
        own = f"--optimizer {optimizer} --lr {rate} --dropout {CORPORA[self.corpus].dropout} --seed {self.seed}"
        system = f"--user-dir lsaccel {_SCORING}" if self.fused else "--use-old-adam"
        precision = ["--bf16"] if self.fused else ["--fp16", "--fp16-init-scale", "4"]  # stock's --bf16 means a TPU
        return [str(self.data), *f"{_MODEL} {_SHARED} {own} {system}".split(), *precision * on_gpu, *self.more_flags]


def runs_on(corpus: str, data: Path) -> list[Run]:
    recipes = CORPORA[corpus].recipes
    stock = Run(corpus, data, recipes[0], SEEDS[0], fused=False)
    return [*(Run(corpus, data, recipe, seed) for recipe in recipes for seed in SEEDS), stock]
