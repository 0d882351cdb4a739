"""Whole training steps: graphs, loss scaling and the example."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import lsaccel.nn
from lsaccel.optim import FusedAdam
from tests.support.fairseq_runs import run_python

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch" / "train.py"


def train(device, wrap):
    torch.manual_seed(0)
    words = lsaccel.nn.Embedding(50, 64, 0, positions="sinusoidal", dropout=0.1).to(device)
    model = lsaccel.nn.convert(torch.nn.Transformer(64, 1, 1, 1, 64, batch_first=True), graphs=False).to(device)
    optimizer = FusedAdam([*words.parameters(), *model.parameters()], lr=3e-3, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler, python_runs = torch.amp.GradScaler(device.type, init_scale=128.0, growth_interval=3), []

    def step(ids):
        python_runs.append(ids.shape)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            mask = model.generate_square_subsequent_mask(ids.shape[1], device)
            features = model(words(ids), words(ids), tgt_mask=mask, tgt_is_causal=True, src_key_padding_mask=ids == 0)
            loss = lsaccel.nn.functional.cross_entropy(features.flatten(0, 1), ids.flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return {"loss": loss}

    run, losses, generator = wrap(step), [], torch.Generator().manual_seed(1)
    for number in range(12):
        losses.append(run(torch.randint(0, 9, (4, 6 + number % 2), generator=generator).to(device))["loss"].detach())
        scheduler.step()
    return torch.stack(losses), scaler.get_scale(), len(python_runs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_graphed_steps_equal_ordinary_ones(device):
    expected, scale, _ = train(device, lambda step: step)
    losses, graphed_scale, python_runs = train(device, lsaccel.nn.graphed)
    assert torch.equal(losses, expected)
    assert losses[-1] < losses[0] / 2
    assert graphed_scale == scale == 128 * 2**4
    assert python_runs == (4 if device.type == "cuda" else 12)


def test_example_translates_with_the_cache_as_torch_does_without():
    example = runpy.run_path(str(EXAMPLE))
    torch.manual_seed(0)
    model, source = example["Translator"](torch.nn, 30, 32, 2, 16).eval(), example["make_batch"](64, 30, 16)[0]
    expected = model.translate(source)
    assert torch.equal(lsaccel.nn.convert(model).translate(source), expected) and len(expected.unique()) > 5


@pytest.mark.parametrize("flags", [(), ("--torch",)], ids=["lsaccel", "torch"])
def test_example_learns(flags):
    sizes = ("--steps", "20", "--tokens", "128", "--vocabulary", "6", "--width", "32", "--depth", "1", "--lr", "1e-2")
    output = run_python(f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')", *sizes, *flags).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 5
    assert losses[-1] < min(losses[0], 1.6)
    assert re.search(r"\] -> \[.*\n\d+% of the translated tokens are right", output)
