"""Measures one cell: `Seq2SeqTrainer.train` with its data loader and logging, `generate`, or the limit."""

from __future__ import annotations

import tempfile
from typing import Any

import tokenizers
import torch
import transformers

from lsaccel import hf_ext
from lsaccel.bench.harness import timing
from lsaccel.bench.training import products
from lsaccel.bench.training.with_hf.batches import (
    END,
    LONGEST,
    PAD,
    Example,
    batches_for,
    count_tokens,
    largest_batch,
    padding_share,
)
from lsaccel.bench.training.with_hf.cells import BEAMS, GENERATION, NEW_TOKENS, HfCell, Shape
from lsaccel.bench.training.workload import DTYPES, Timing

_LOADER_WORKERS = 4  # transformers' collator takes longer than a fast update does
_MOST_PASSES = 1000
_LEAD_IN = 2  # updates: one that makes Adam's state, and one on the largest batch


def rehearse(cell: HfCell) -> None:
    if cell.system == "lsaccel" and timing.on_gpu():
        measure(cell._replace(shape=cell.shape._replace(layers=1), timing=Timing(0.0, 1, 1)))


def measure(cell: HfCell) -> dict[str, Any]:
    if timing.on_gpu():
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, which slows stock
    batches = batches_for(cell)
    row = (_limit if cell.system == "limit" else _generate if cell.task == GENERATION else _train)(cell, batches)
    timing.release_memory()
    return row


def build_model(shape: Shape, device: torch.device) -> transformers.PreTrainedModel:
    sizes: dict[str, int]
    if shape.model_type == "t5":
        sizes = {"d_ff": shape.hidden, "num_heads": shape.heads, "d_kv": shape.width // shape.heads}
        sizes |= {"num_layers": shape.layers, "tie_word_embeddings": False}
    else:
        per_side = {"layers": shape.layers, "ffn_dim": shape.hidden, "attention_heads": shape.heads}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in per_side.items()}
        sizes["max_position_embeddings"] = LONGEST
    tokens = {"pad_token_id": PAD, "eos_token_id": END, "decoder_start_token_id": END}
    config = transformers.AutoConfig.for_model(
        shape.model_type, vocab_size=shape.vocabulary, d_model=shape.width, **sizes, **tokens, **shape.settings
    )
    torch.manual_seed(1)
    with device:
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if shape.model_type == "t5":  # Flan-T5's projection is a matrix of its own, which only a checkpoint unties
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * shape.width**-0.5)
    return model


def _collator() -> transformers.DataCollatorForSeq2Seq:
    """Pads as users' collators do. Only the pad id of its tokenizer matters."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "<pad>": PAD}, "<unk>"))
    return transformers.DataCollatorForSeq2Seq(
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    )


class _Passes(transformers.TrainerCallback):
    """After the lead-in, ends a pass after every `updates`, and training once the timed repeats are done."""

    def __init__(self, windows: timing.Windows, updates: int) -> None:
        self._windows, self._updates = windows, updates
        self.memory: dict[str, int | None] = {}

    def on_step_end(
        self,
        args: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **kwargs: object,
    ) -> None:
        if state.global_step == 1 and timing.on_gpu():
            torch.cuda.reset_peak_memory_stats()
        elif state.global_step == _LEAD_IN:
            self.memory = self._windows.memory()
        elif state.global_step > _LEAD_IN and (state.global_step - _LEAD_IN) % self._updates == 0:
            self._windows.end_pass()
            if self._windows.done:
                control.should_training_stop = True
                self.memory = max(self.memory, self._windows.memory(), key=lambda memory: memory["peak_bytes"] or 0)


def _train(cell: HfCell, batches: list[list[Example]]) -> dict[str, Any]:
    windows = timing.Windows(cell.timing)
    model, passes = build_model(cell.shape, timing.device()), _Passes(windows, len(batches))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            per_device_train_batch_size=cell.sentences,
            train_sampling_strategy="sequential",
            dataloader_num_workers=_LOADER_WORKERS if timing.on_gpu() else 0,
            dataloader_pin_memory=timing.on_gpu(),
            optim="adamw_torch_fused",
            bf16=cell.precision == "bf16",
            fp16=cell.precision == "fp16",
            torch_compile=cell.system == "compiled",
            use_cpu=not timing.on_gpu(),
            save_strategy="no",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or a machine with several would run DataParallel
        trainer = (hf_ext.Seq2SeqTrainer if cell.system == "lsaccel" else transformers.Seq2SeqTrainer)(
            model,
            arguments,
            _collator(),
            [example for batch in (batches[0], largest_batch(cell), *batches * _MOST_PASSES) for example in batch],
            callbacks=[passes],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    if not 0 < loss < float("inf"):
        raise RuntimeError("the loss is not finite, so the times would not be those of real training")
    return {
        **windows.summary(sum(count_tokens(batch)[1] for batch in batches), len(batches)),
        **passes.memory,
        "padding": padding_share(batches),
        "parameters": model.num_parameters(),
    }


def _generate(cell: HfCell, batches: list[list[Example]]) -> dict[str, Any]:
    """Random weights would stop anywhere, so every sentence gets the same number of tokens."""
    windows = timing.Windows(cell.timing)
    model = build_model(cell.shape, timing.device()).to(getattr(torch, DTYPES[cell.precision])).eval()
    if cell.system == "lsaccel":
        hf_ext.convert(model)
    inputs = [_collator()([{"input_ids": each["input_ids"]} for each in batch]) for batch in batches]
    while not windows.done:
        for batch in inputs:
            ids, mask = (batch[name].to(timing.device()) for name in ("input_ids", "attention_mask"))
            lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            model.generate(ids, attention_mask=mask, num_beams=BEAMS, **lengths).cpu()
        windows.end_pass()
    return {**windows.summary(NEW_TOKENS * cell.sentences * len(batches), len(batches)), **windows.memory()}


def _limit(cell: HfCell, batches: list[list[Example]]) -> dict[str, Any]:
    shape = cell.shape
    parameters = build_model(shape, torch.device("meta")).num_parameters(only_trainable=True)
    gated = str(shape.settings.get("feed_forward_proj")).startswith("gated")
    vocabulary = shape.vocabulary + -shape.vocabulary % 64  # cuBLAS is several times slower on odd sizes
    matrices = products.matrices(shape.width, shape.hidden, shape.layers, shape.layers, vocabulary, gated)
    tokens = [count_tokens(batch) for batch in batches]
    return products.measure_limit(matrices, tokens, len(tokens), parameters, cell.precision, cell.timing)
