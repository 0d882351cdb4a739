"""A sharded model's layers, replayed from shared graphs. One rank is enough, since its weights move too."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lsaccel import hf_ext
from lsaccel.bench.hf.models import layers_of
from lsaccel.engine.graphs.capture import capturer_for
from lsaccel.engine.run import layer_graphs
from tests.hf_ext.adapters import with_lora
from tests.hf_ext.models import build, collate, sentences


@pytest.fixture
def shard(graph_device, caplog):
    def shard(model):
        for module in (*layers_of(model), model):
            fully_shard(module, mesh=mesh)
        return model.train()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(graph_device.type, (1,))
    yield shard
    dist.destroy_process_group()
    assert not [record for record in caplog.get_records("call") if "lsaccel leaves" in record.getMessage()]


def converted(model):
    return hf_ext.convert(model, loss_only=True)


def batch_for(model, count=4, seed=0):
    return {name: tensor.to(model.device) for name, tensor in collate(sentences(count, seed=seed)).items()}


def gradients(model):
    found = {name: each.grad.to_local() for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return found


def loss_and_gradients(model, count=4, seed=0):
    torch.manual_seed(seed)
    (loss := model(**batch_for(model, count, seed)).loss).backward()
    return loss.detach(), gradients(model)


def assert_same(own, expected):
    torch.testing.assert_close(own, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: build("bart", dropout=0.2, attention_dropout=0.2, activation_dropout=0.2),
        lambda: build("flan-t5", dropout_rate=0.2),
        lambda: with_lora(build("m2m100"), lora_dropout=0.3),
    ],
    ids=["BART", "T5", "LoRA"],
)
def test_replayed_layers_draw_the_masks_of_launched_ones(make_model, shard, monkeypatch):
    model = shard(converted(make_model()))
    loss_and_gradients(model)  # the rehearsal draws numbers too
    replayed = loss_and_gradients(model)
    monkeypatch.setattr(layer_graphs, "MOST_REPLAYED_WORK", 0)
    assert_same(replayed, loss_and_gradients(model))


@pytest.mark.parametrize("most_work", [0, layer_graphs.MOST_REPLAYED_WORK])
def test_adapters_on_the_encoders_output_have_dropout(most_work, shard, monkeypatch):
    monkeypatch.setattr(layer_graphs, "MOST_REPLAYED_WORK", most_work)
    model = shard(converted(with_lora(build("bart"), lora_dropout=0.3, target_modules=r".*encoder_attn.v_proj")))
    assert model(**batch_for(model)).loss != model(**batch_for(model)).loss


def test_layers_that_share_a_graph_draw_masks_of_their_own(shard):
    model = build("mbart", activation_dropout=0.5, decoder_ffn_dim=200)
    batch = {name: tensor[:1, :1] for name, tensor in batch_for(shard(converted(model))).items()}
    model(**batch, decoder_input_ids=batch["input_ids"]).loss.backward()
    dropped = [tuple(layer.fc1.bias.grad.to_local().eq(0).tolist()) for layer in model.model.decoder.layers]
    assert len(set(dropped)) == 3 and all(60 < sum(mask) < 140 for mask in dropped)


def test_alike_layers_and_batches_share_their_graphs(shard, graph_device, monkeypatch):
    capturer, captures = capturer_for(graph_device), []
    capture = capturer.capture
    monkeypatch.setattr(capturer, "capture", lambda pool: captures.append(1) or capture(pool))

    def captured_for(layers):
        captures.clear()
        model = shard(converted(build("bart", encoder_layers=layers, decoder_layers=layers)))
        loss_and_gradients(model)
        first = len(captures)
        loss_and_gradients(model, seed=1)
        assert len(captures) == first
        return first

    assert captured_for(1) == captured_for(5) > 0


def test_batches_that_grow_and_shrink_give_stocks_gradients(shard):
    model, stock = shard(converted(build("t5"))), shard(build("t5"))
    for count in (2, 90, 3, 200, 90):
        assert_same(loss_and_gradients(model, count, count), loss_and_gradients(stock, count, count))


def test_two_forward_passes_may_await_one_backward_pass(shard):
    def both(model):
        sum(model(**batch_for(model, 3 + seed, seed)).loss for seed in range(2)).backward()
        return gradients(model)

    assert_same(both(shard(converted(build("bart")))), both(shard(build("bart"))))


def test_a_batch_that_overflows_leaves_nothing_behind(shard):
    model = shard(converted(build("bart")))
    expected = loss_and_gradients(model, 2)
    (model(**batch_for(model, 6)).loss * torch.inf).backward()
    model.zero_grad()
    assert_same(loss_and_gradients(model, 2), expected)


def test_what_is_changed_in_one_layer_acts_at_once(shard):
    model, stock = shard(converted(build("bart"))), shard(build("bart"))
    for change in (
        lambda layers: None,
        lambda layers: layers[1].fc1.requires_grad_(False),
        lambda layers: layers[1].fc1.requires_grad_(True),
        lambda layers: setattr(layers[2].final_layer_norm, "eps", 0.5),
        lambda layers: layers[0].fc2.weight.detach().mul_(2),
    ):
        for each in (model, stock):
            change(each.model.decoder.layers)
        for _ in range(2):  # the first call after a change is launched
            assert_same(loss_and_gradients(model), loss_and_gradients(stock))


def alive(references):
    gc.collect()
    return sum(each() is not None for each in references)


def test_sharding_frees_the_whole_weights_of_a_converted_model(shard):
    model = converted(build("bart")).train()
    model.zero_grad()
    whole = [weakref.ref(each) for each in model.parameters()]
    shard(model)
    assert not alive(whole)


def test_a_model_that_ran_before_it_was_sharded_frees_them_at_its_next_batch(shard, graph_device):
    model = converted(build("bart").to(graph_device))
    model.train()(**batch_for(model)).loss.backward()
    model.eval().generate(batch_for(model)["input_ids"], max_new_tokens=2)
    whole = [weakref.ref(each) for each in model.parameters()]
    loss_and_gradients(shard(model))
    assert not alive(whole)
