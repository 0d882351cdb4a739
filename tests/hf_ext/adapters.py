"""Tiny models with peft's adapters."""

import peft
import torch


def with_lora(model, **settings):
    """Both matrices of each adapter are random, so that each has a gradient from the first update on."""
    reads_ids = model.main_input_name == "input_ids"
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": reads_ids and "SEQ_2_SEQ_LM"}
    torch.manual_seed(1)
    config = peft.LoraConfig(**{name: value for name, value in (defaults | settings).items() if value})
    return randomised(peft.get_peft_model(model, config))


def randomised(model):
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("lora_B", "lora_embedding_A", "tokens_delta", "modules_to_save")):
            parameter.data += 0.1 * torch.randn(parameter.shape).to(parameter)
    return model
