"""Ways in which researchers change a fairseq run, as flags. `recipe_code` has the classes that they name."""

from __future__ import annotations

from typing import NamedTuple

UNMODIFIED = "unmodified"
_BOTH_WAYS = ("--lang-pairs", "{source}-{target},{target}-{source}")


class Recipe(NamedTuple):
    title: str
    flags: tuple[str, ...] = ()  # they follow the unmodified ones, and so override them
    own_task: bool = False  # its data set is not one corpus of pairs
    own_model: bool = False  # it has no `--share-all-embeddings`


RECIPES = {
    UNMODIFIED: Recipe("Unmodified"),
    "adapter": Recipe("An encoder subclass with an adapter", ("--arch", "bench_adapter_transformer")),
    "muon": Recipe("`--optimizer muon`", ("--optimizer", "muon")),
    "layerdrop": Recipe("LayerDrop 0.1", ("--encoder-layerdrop", "0.1", "--decoder-layerdrop", "0.1")),
    "multi-epoch": Recipe(
        "`translation_multi_simple_epoch`",
        ("--task", "translation_multi_simple_epoch", *_BOTH_WAYS, "--encoder-langtok", "src", "--decoder-langtok"),
        own_task=True,
    ),
    "amp": Recipe("`--amp`", ("--amp", "--amp-init-scale", "4")),
    "r-drop": Recipe("R-Drop", ("--criterion", "bench_r_drop")),
    "distillation": Recipe("Distillation from a frozen teacher", ("--criterion", "bench_distillation")),
    "own-step": Recipe("A task's own `train_step`", ("--task", "bench_own_step")),
    "multilingual": Recipe(
        "`multilingual_transformer`",
        ("--task", "multilingual_translation", *_BOTH_WAYS, "--arch", "multilingual_transformer", "--share-decoders"),
        own_task=True,
        own_model=True,
    ),
    "speech": Recipe(
        "`s2t_transformer` on synthetic features",
        ("--task", "bench_speech", "--arch", "s2t_transformer", "--num-workers", "4"),
        own_model=True,
    ),
}


def recipe_flags(name: str, source: str, target: str) -> list[str]:
    recipe = RECIPES[name]
    languages = [] if recipe.own_task else ["--source-lang", source, "--target-lang", target]
    tying = "--share-decoder-input-output-embed" if recipe.own_model else "--share-all-embeddings"
    return [*languages, tying, *(flag.format(source=source, target=target) for flag in recipe.flags)]
