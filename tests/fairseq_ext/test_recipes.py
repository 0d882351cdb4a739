"""Researchers' own code between the stages, through fairseq-train: stock's updates, replayed from graphs."""

import pytest

from lsaccel.bench.training.recipes import RECIPES, recipe_flags
from tests.fairseq_ext.models import CALM_ADAM, FUSED, assert_same_run, said
from tests.fairseq_ext.trainer_runs import STAND_IN_GRAPHS, notes, script
from tests.support.fairseq_runs import train

RECIPE_CODE = "import lsaccel.bench.training.recipe_code"
COUNT_CALLS = """
    import atexit
    from lsaccel.fairseq_ext.model import layers
    from lsaccel.engine.run import kl_divergence
    eager, divergences, kl_divergence.FEWEST_TERMS = [], [], 1
    around(kl_divergence, "kl_terms_forward")(lambda run, *args: (divergences.append(1), run(*args))[1])
    around(layers, "run_stack")(lambda run, *args, **kwargs: (eager.append(1), run(*args, **kwargs))[1])
    counts = lambda: {"eager": len(eager), "replays": capturer.replays, "divergences": len(divergences)}
    atexit.register(lambda: note("calls", counts()))
"""
WHOLE = "model and loss run as one step"
PATHS = {
    "unmodified": WHOLE,
    "adapter": "because AdapterEncoder overrides forward",
    "layerdrop": WHOLE,
    "multi-epoch": WHOLE,
    "amp": WHOLE,
    "r-drop": "because RDrop is a criterion with a loss of its own",
    "distillation": "because Distillation is a criterion with a loss of its own",
    "own-step": "because OwnStepTask overrides train_step",
    "multilingual": "because MultilingualTranslationTask overrides train_step",
    "speech": "because S2TTransformerModel is not",
}


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "muon"])  # stock has no Muon
def test_a_recipe_gives_stocks_updates_from_graphs_and_names_its_path(name, corpus, tmp_path):
    flags = (*CALM_ADAM, *recipe_flags(name, "src", "tgt"), "--label-smoothing", 0.1, "--num-workers", 0)
    flags += ("--conv-channels", 16) if name == "speech" else ()
    stock = train(corpus, tmp_path / "stock", *flags, prelude=RECIPE_CODE)
    prelude = script(RECIPE_CODE, STAND_IN_GRAPHS, COUNT_CALLS)
    fused = train(corpus, tmp_path / "fused", *FUSED, *flags, prelude=prelude)
    assert_same_run(fused, stock, tmp_path / "fused", tmp_path / "stock")
    (calls,) = notes(fused, "calls")
    assert calls["eager"] == 0 and calls["replays"] >= 4 * 4  # two sides, both directions, four updates
    assert calls["divergences"] == {"r-drop": 2 * 4, "distillation": 4}.get(name, 0)
    (path,) = [line for line in said(fused).splitlines() if line.startswith("path: ")]
    assert PATHS[name] in path and "without CUDA graphs" not in fused.output


def test_a_changed_layer_is_named_and_costs_only_its_own_graphs(corpus, tmp_path):
    change = """
        @around(TranslationTask, "build_model")
        def _(build, *args, **kwargs):
            model = build(*args, **kwargs)
            model.encoder.layers[1].fc1.register_forward_hook(lambda module, inputs, output: 2 * output)
            model.decoder.layers[0].activation_fn = torch.sin
            return model
    """
    flags = (*CALM_ADAM, "--encoder-layers", 3, "--encoder-normalize-before", "--decoder-layerdrop", 0.3)
    stock = train(corpus, tmp_path / "stock", *flags, prelude=script(change))
    fused = train(corpus, tmp_path / "fused", *FUSED, *flags, prelude=script(change, STAND_IN_GRAPHS, COUNT_CALLS))
    assert_same_run(fused, stock, tmp_path / "fused", tmp_path / "stock")
    assert notes(fused, "calls")[0]["eager"] == 0 and notes(fused, "calls")[0]["replays"] >= 4 * 6
    warnings = [line for line in fused.output.splitlines() if "| WARNING | lsaccel |" in line]
    assert len(warnings) == 2
    assert "source side's layer 1 (of 3)" in warnings[0] and "a Linear has a hook" in warnings[0]
    assert "target side's layer 0 (of 2)" in warnings[1] and "10 times as long: its activation" in warnings[1]


def test_a_loop_over_layers_is_named_in_a_warning(corpus, tmp_path):
    change = """
        from fairseq.models.transformer import TransformerEncoder

        def forward(self, src_tokens, **options):
            x, padding = self.forward_embedding(src_tokens)[0].transpose(0, 1), src_tokens.eq(self.padding_idx)
            for layer in self.layers:
                x = layer(x, padding)
            return {"encoder_out": [x], "encoder_padding_mask": [padding]}

        from fairseq.models.transformer import TransformerModel
        Looping = type("Looping", (TransformerEncoder,), {"forward": forward})
        TransformerModel.build_encoder = classmethod(lambda cls, *args: Looping(*args))
    """
    run = train(corpus, tmp_path, *FUSED, "--no-save", prelude=script(change))
    assert run.output.count("WARNING | lsaccel | Looping runs without CUDA graphs") == 1


def test_a_teacher_that_the_criterion_holds_is_fused_too(corpus, tmp_path):
    change = """
        import copy
        @around(TranslationTask, "build_model")
        def _(build, task, *args, **kwargs):
            model = build(task, *args, **kwargs)
            task.teachers = [copy.deepcopy(model).eval()]
            return model
    """
    run = train(corpus, tmp_path, *FUSED, "--no-save", "--max-update", 1, prelude=script(change))
    assert "TranslationTask.teachers: fused (4 of 4 layers)" in said(run)


def test_a_patched_train_step_still_runs(corpus, tmp_path):
    patch = script("""
        around(Trainer, "train_step")(lambda step, *args: (note("step", 1), step(*args))[1])
    """)
    runs = [
        train(corpus, tmp_path / name, *plug, *CALM_ADAM, prelude=patch) for name, plug in (("a", FUSED), ("b", ()))
    ]
    assert_same_run(*runs, tmp_path / "a", tmp_path / "b")
    assert len(notes(runs[0], "step")) == 4


def test_offloading_changes_nothing_under_dropout(corpus, tmp_path):
    flags = (*FUSED, "--dropout", 0.3, "--no-save")
    plain, offloaded = (train(corpus, tmp_path, *flags, *more) for more in ((), ("--offload-activations",)))
    assert offloaded.losses == plain.losses and len(plain.losses) == 4
