"""Each function that stock runs in an update, a validation, a search and a save is changed, and the change must run."""

import transformers

from lsaccel import hf_ext
from tests.hf_ext.models import build, collate_with_decoder_input, sentences
from tests.hf_ext.runs import make_trainer
from tests.support import mutation

SMALL = {"bart": {"encoder_layers": 1, "decoder_layers": 1}, "flan-t5": {"num_layers": 1, "num_decoder_layers": 1}}
PHASES = (
    "training_step",
    "_clip_grad_norm",
    "_get_grad_norm",
    "floating_point_ops",
    "prediction_step",
    "generate",
    "save_model",
)


def scenarios(trainer_class, family, folder):
    """T5's have label smoothing and greedy search, and BART's beam search."""
    is_t5, examples = family == "flan-t5", sentences(2)
    extras = {"train_dataset": examples, "eval_dataset": examples, "data_collator": collate_with_decoder_input}
    settings = {"max_steps": 1, "learning_rate": 0.0, "label_smoothing_factor": 0.1 * is_t5}
    trainer = make_trainer(trainer_class, build(family, **SMALL[family]), folder, extras=extras, **settings)
    search = {"max_length": 3, "min_length": 3, "num_beams": 1 if is_t5 else 2, "no_repeat_ngram_size": 2}

    def anew(work):
        def scenario():
            vars(trainer.model).pop("_lsaccel_snapshot", None)  # an edit is there before the process starts
            work()

        return scenario

    def generate():
        trainer.model.eval().generate(collate_with_decoder_input(examples)["input_ids"], **search)

    return map(anew, (trainer.evaluate, trainer.train, generate, trainer.save_model))


def test_every_change_acts(tmp_path):
    skipped, done = {}, set()
    for family in SMALL:
        stocks, ours = (scenarios(each.Seq2SeqTrainer, family, tmp_path) for each in (transformers, hf_ext))
        for stock, fused in zip(stocks, ours, strict=True):
            stock()  # some functions run only once in a process
            stock_calls = mutation.observe(stock, "transformers", PHASES)
            # A configuration only holds settings, from which stock's own constructors have built the modules.
            stock_calls = {
                code: count for code, count in stock_calls.items() if "configuration" not in code.co_filename
            }
            missed, tried = mutation.skipped_changes(stock, stock_calls, fused, "transformers", tmp_path, done)
            skipped |= missed
            done.update(tried)
    assert skipped == {} and len(done) > 80
