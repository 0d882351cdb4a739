"""Run under torchrun: each rank compares lsaccel's trainer with stock's, and prints each case that agrees."""

import gc
import sys

import torch
import transformers

from lsaccel import hf_ext
from tests.hf_ext.adapters import with_lora
from tests.hf_ext.models import build, collate_with_decoder_input, features_of
from tests.hf_ext.runs import assert_same_run, make_trainer


def with_own_loss(base):
    class Trainer(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).logits.square().mean()

    return Trainer


def clipping_after_the_step(base):
    class Trainer(base):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
            return loss

    return Trainer


def with_own_backward(base):
    class Trainer(base):
        def training_step(self, model, inputs, items):
            loss = self.compute_loss(model.train(), inputs, num_items_in_batch=items)
            loss.backward()
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
            return loss.detach()

    return Trainer


def frozen():
    model = build("bart")
    model.model.encoder.layers[0].requires_grad_(False)
    return model


SMOOTHED = {"label_smoothing_factor": 0.1, "extras": {"data_collator": collate_with_decoder_input}}
CASES = {
    "plain": (lambda: build("t5"), {"eval_strategy": "steps", "eval_steps": 5}),
    "accumulated": (frozen, {"gradient_accumulation_steps": 2, **SMOOTHED}),
    "layer drop": (lambda: build("m2m100", encoder_layerdrop=0.5), {"optim": "sgd", "learning_rate": 0.1}),
    "whisper": (lambda: build("whisper"), features_of("whisper")),
    "LoRA": (lambda: with_lora(build("t5"), bias="all"), {"gradient_accumulation_steps": 2}),
    "own loss": (lambda: build("marian"), {"subclass": with_own_loss}),
    "clipped": (lambda: build("t5"), {"subclass": clipping_after_the_step, "gradient_accumulation_steps": 2}),
    "own backward": (lambda: build("bart"), {"subclass": with_own_backward, **SMOOTHED}),
}


def run(trainer_class, make_model, subclass=lambda base: base, **settings):
    trainer = make_trainer(subclass(trainer_class), make_model(), sys.argv[1], ddp_backend="gloo", **settings)
    trainer.model.get_output_embeddings().weight.data += trainer.args.process_index  # rank 0's weights must win
    trainer.train()
    return trainer


def trained_again_by_stock(first_class):
    model = run(first_class, lambda: build("t5"), max_steps=2).model
    return run(transformers.Seq2SeqTrainer, lambda: model)


if __name__ == "__main__":
    gc.freeze()  # or each collection visits all that has been imported
    for name, (make_model, settings) in CASES.items():
        own, stock = (
            run(each, make_model, **settings) for each in (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer)
        )
        assert isinstance(stock.model_wrapped, torch.nn.parallel.DistributedDataParallel) and own.args.world_size == 2
        assert_same_run(own, stock)
        print(f"{name} agrees\n", end="", flush=True)
    own, stock = map(trained_again_by_stock, (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer))
    assert_same_run(own, stock)
    torch.distributed.destroy_process_group()
