"""Run under torchrun: a converted model under `fully_shard` against a plain one. Prints each case that agrees."""

import collections
import gc
from unittest import mock

import peft
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lsaccel import hf_ext
from lsaccel.engine.run import layer_graphs
from lsaccel.engine.run.side_in_parts import SideInParts
from tests.hf_ext.models import build, collate, sentences
from tests.support import stand_in_graphs

UPDATES, MICRO_BATCHES = 3, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS = ("BartEncoderLayer", "BartDecoderLayer", "M2M100EncoderLayer", "M2M100DecoderLayer", "T5Block")


def with_lora():
    settings = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=3, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(build("t5"), settings)


def with_checkpointing():
    model = build("t5")
    model.gradient_checkpointing_enable()
    return model


def with_wrapped_layers():
    model = build("bart")
    for stack in (model.model.encoder, model.model.decoder):
        stack.layers = torch.nn.ModuleList(checkpoint_wrapper(layer) for layer in stack.layers)
    return model


Case = collections.namedtuple("Case", "make_model more_units policy tolerance", defaults=((), {}, 2e-4))
CASES = {
    "post-norm": Case(lambda: build("bart")),
    "layer drop": Case(lambda: build("m2m100", encoder_layerdrop=0.4, decoder_layerdrop=0.4)),
    "many units": Case(lambda: build("flan-t5"), ("lm_head", "encoder.final_layer_norm", "decoder.final_layer_norm")),
    "checkpointing": Case(with_checkpointing),
    "wrapped layers": Case(with_wrapped_layers, ("model.decoder.embed_positions",)),
    "LoRA": Case(with_lora),
    "bf16": Case(lambda: build("bart"), (), {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}, 3e-2),
    "one rank as stock": Case(lambda: build("t5")),
}


def shard(model, case):
    policy = MixedPrecisionPolicy(**case.policy)
    for name, module in list(model.named_modules())[::-1]:
        inner = getattr(module, "_checkpoint_wrapped_module", module)
        if (type(inner).__name__ in LAYERS and not name.endswith("wrapped_module")) or name in case.more_units:
            fully_shard(module, mp_policy=policy)
    return fully_shard(model, mp_policy=policy)


def batch_for(name, number):
    rank = dist.get_rank()
    batch = collate(
        [each | {"input_ids": [5, 6, *each["input_ids"]]} for each in sentences(2 + rank, seed=9 * number + rank)]
    )
    if name == "one rank as stock" and rank == 1:
        batch["attention_mask"][0, 1] = 0  # the engine takes no gap in a sentence
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def train(name, model):
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
    torch.manual_seed(1)
    for number in range(UPDATES * MICRO_BATCHES):
        is_last = (number + 1) % MICRO_BATCHES == 0
        model.set_requires_gradient_sync(is_last)
        (loss := model.train()(**batch_for(name, number)).loss).backward()
        results.append(loss.detach().float())
        if is_last:
            optimizer.step()
            model.zero_grad()
    results += [parameter.detach().to_local().clone() for parameter in model.parameters()]
    with torch.no_grad():
        return [*results, model.eval()(**batch_for(name, 0)).logits.float().softmax(-1)]


def generated(model):
    dist.fsdp.register_fsdp_forward_method(model, "generate")
    batch = batch_for("", 0)
    return model.generate(
        batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=4, synced_gpus=True
    )


def counted(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def compare(name, case, converts_first):
    """Small batches replay their layers and large ones launch them, so each case runs both ways."""
    stock = shard(case.make_model(), case)
    expected, is_fused = train(name, stock), name != "one rank as stock" or dist.get_rank() != 1
    for most_work in (layer_graphs.MOST_REPLAYED_WORK, 0):
        model = case.make_model()
        # Users convert before sharding and after it, with and without the logits.
        own = (
            shard(hf_ext.convert(model), case) if converts_first else hf_ext.convert(shard(model, case), loss_only=True)
        )
        with (
            mock.patch.object(layer_graphs, "MOST_REPLAYED_WORK", most_work),
            counted(SideInParts, "run") as parts,
            counted(layer_graphs.LayerGraphs, "run") as replays,
        ):
            torch.testing.assert_close(train(name, own), expected, rtol=0, atol=case.tolerance)
        assert (parts.called, replays.called) == (is_fused, is_fused and most_work > 0), name
    if name == "post-norm":
        assert torch.equal(generated(own), generated(stock))


def main():
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()  # or the mesh would give each rank a card of its own
    else:
        stand_in_graphs.install()
    dist.init_process_group("gloo")
    for index, (name, case) in enumerate(CASES.items()):
        compare(name, case, converts_first=index % 2)
        print(f"{name} agrees\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    gc.freeze()  # or each collection visits all that has been imported
    main()
