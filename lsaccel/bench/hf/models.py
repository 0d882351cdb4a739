"""A published model's shape with random weights, set up as a job's users set it up."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from lsaccel.bench.hf.batches import LONGEST
from lsaccel.bench.hf.jobs import END, PAD, Job, Shape

_RANK, _LORA_DROPOUT = 16, 0.05


def build_model(shape: Shape, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    sizes: dict[str, Any]
    if shape.model_type == "t5":
        sizes = {"d_ff": shape.hidden, "num_heads": shape.heads, "d_kv": shape.width // shape.heads}
        sizes |= {"num_layers": shape.layers, "tie_word_embeddings": False}
    else:
        per_side = {"layers": shape.layers, "ffn_dim": shape.hidden, "attention_heads": shape.heads}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in per_side.items()}
        speech = {"max_source_positions": shape.frames // 2, "bos_token_id": END, "begin_suppress_tokens": None}
        sizes |= speech if shape.frames else {"max_position_embeddings": LONGEST}
    tokens = {"pad_token_id": PAD, "eos_token_id": END, "decoder_start_token_id": END}
    config = transformers.AutoConfig.for_model(
        shape.model_type, vocab_size=shape.vocabulary, d_model=shape.width, **sizes, **tokens, **shape.settings
    )
    kind = transformers.AutoModelForSpeechSeq2Seq if shape.frames else transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(1)
    with device:
        model = kind.from_config(config, dtype=dtype)
    if shape.model_type == "t5":  # Flan-T5's projection is a matrix of its own, which only a checkpoint unties
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * shape.width**-0.5)
    return model


def model_for(job: Job, shape: Shape, device: torch.device, half: torch.dtype) -> Any:
    model = build_model(shape, device, half if job.generates or job.base != "fp32" else torch.float32)
    if job.base == "nf4":
        _quantise(model, half)
    if not job.lora:
        return model
    import peft

    task = None if shape.frames else "SEQ_2_SEQ_LM"
    config = peft.LoraConfig(
        task_type=task, r=_RANK, lora_alpha=2 * _RANK, lora_dropout=_LORA_DROPOUT, target_modules=job.lora
    )
    with device:
        return peft.get_peft_model(model, config)


def layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]


def _quantise(model: Any, dtype: torch.dtype) -> None:
    """Leaves the model as `load_in_4bit` does, with no checkpoint to write and read back."""
    import bitsandbytes

    kept = ("lm_head", "proj_out", *(model._keep_in_fp32_modules or ()))
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear) and name.rpartition(".")[2] not in kept:
            sizes = (module.in_features, module.out_features, module.bias is not None)
            small = bitsandbytes.nn.Linear4bit(*sizes, dtype, quant_type="nf4", device="meta")
            small.weight = bitsandbytes.nn.Params4bit(module.weight.data, quant_type="nf4", module=small)
            small.bias = module.bias
            model.set_submodule(name, small.to(module.weight.device))
    model.is_loaded_in_4bit = True
