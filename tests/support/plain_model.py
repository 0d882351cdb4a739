"""A Transformer in plain PyTorch on padded tensors, which also describes itself to the blocks."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from lsaccel.blocks.attention import CrossAttention, SelfAttention, with_kv_starts
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.model import Model, Side
from lsaccel.blocks.stack import Stack
from lsaccel.engine.params.layout import parameter_groups
from lsaccel.engine.params.weights import linear, norm
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.ops.attention import Heads
from lsaccel.ops.cross_entropy import Smoothing

PAD = 1
EPSILON = 0.1


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm, self.heads = nn.LayerNorm(width), Heads(heads, width // heads)

    def forward(self, x, memory, visible):
        memory = x if memory is None else memory
        q, k, v = (y.unflatten(-1, self.heads[:2]).transpose(1, 2) for y in (self.q(x), self.k(memory), self.v(memory)))
        scores = (q @ k.mT * self.heads.size**-0.5).masked_fill(~visible[:, None], -1e30)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width, hidden, heads, cross):
        super().__init__()
        self.own, self.cross = Attention(width, heads), Attention(width, heads) if cross else None
        self.expand, self.contract = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norm = nn.LayerNorm(width)


class Half(nn.Module):
    def __init__(self, table, width, hidden, heads, depth, cross, final_norm, embedding_norm, longest):
        super().__init__()
        self.table, self.positions = table, nn.Embedding(longest, width)
        self.embedding_norm = nn.LayerNorm(width) if embedding_norm else None
        self.layers = nn.ModuleList(Layer(width, hidden, heads, cross) for _ in range(depth))
        self.norm = nn.LayerNorm(width) if final_norm else None


class PlainModel(nn.Module):
    def __init__(
        self,
        *,
        width=24,
        expansion=2,
        heads=2,
        depth=2,
        vocabulary=37,
        pre_norm=True,
        final_norm=True,
        embedding_norm=False,
        tied=True,
        encoder=True,
        activation="relu",
        dropout=0.0,
        recompute=False,
        longest=64,
    ):
        super().__init__()
        torch.manual_seed(0)
        self.pre_norm, self.activation, self.dropout, self.recompute = pre_norm, activation, dropout, recompute
        tables = [nn.Embedding(vocabulary, width, PAD) for _ in range(2)]
        sizes, shape = (width, expansion * width, heads, depth), (final_norm, embedding_norm, longest)
        self.encoder = Half(tables[0], *sizes, False, *shape) if encoder else None
        self.decoder = Half(tables[0 if tied else 1], *sizes, encoder, *shape)
        self.projection = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.projection.weight = self.decoder.table.weight
        for parameter in self.parameters():
            parameter.data.normal_(std=0.2 if parameter.dim() == 1 else width**-0.5)
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.weight.data += 1

    def forward(self, source, previous, target, kept=(None, None)):
        """The summed loss by autograd, without dropout."""
        memory = None if self.encoder is None else self._run(self.encoder, source, False, None, None, kept[0])
        features = self._run(self.decoder, previous, True, memory, None if memory is None else source != PAD, kept[1])
        logits = self.projection(features).flatten(0, 1)
        return functional.cross_entropy(
            logits, target.flatten(), ignore_index=PAD, reduction="sum", label_smoothing=EPSILON
        )

    def _run(self, half, ids, causal, memory, memory_real, kept=None):
        real = ids != PAD
        x = 2.0 * half.table(ids) + half.positions((real.cumsum(1) - 1).clamp(min=0))
        x = x if half.embedding_norm is None else half.embedding_norm(x)
        visible = real[:, None].expand(-1, ids.shape[1], -1)
        for layer in half.layers if kept is None else itertools.compress(half.layers, kept):
            x = self._join(x, layer.own.norm, layer.own, None, visible.tril() if causal else visible)
            if layer.cross is not None:
                x = self._join(x, layer.cross.norm, layer.cross, memory, memory_real[:, None])
            x = self._join(x, layer.norm, self._feed_forward, layer)
        return x if half.norm is None else half.norm(x)

    def _feed_forward(self, x, layer):
        return layer.contract(getattr(functional, self.activation)(layer.expand(x)))

    def _join(self, x, layer_norm, branch, *args):
        return x + branch(layer_norm(x), *args) if self.pre_norm else layer_norm(x + branch(x, *args))

    def describe_stack(self, half, bind):
        rates, layers = (self.dropout, self.dropout), []
        for layer in half.layers:
            own, cross = layer.own, layer.cross
            qkv, out = linear(bind, own.q, own.k, own.v), linear(bind, own.out)
            sublayers = [SelfAttention(qkv, out, own.heads, norm(bind, own.norm), *rates)]
            if cross is not None:
                q, out = linear(bind, cross.q), linear(bind, cross.out)
                sublayers.append(CrossAttention(q, out, cross.heads, norm(bind, cross.norm), *rates))
            products = linear(bind, layer.expand), linear(bind, layer.contract)
            layers.append([*sublayers, FeedForward(*products, self.activation, norm(bind, layer.norm), *rates)])
        kv = [part for layer in half.layers if layer.cross is not None for part in (layer.cross.k, layer.cross.v)]
        return Stack(
            with_kv_starts(layers),
            self.pre_norm,
            norm(bind, half.norm),
            linear(bind, *kv) if kv else None,
            self.recompute,
        )

    def describe_embedding(self, half, bind):
        tables = bind(half.table.weight), bind(half.positions.weight)
        return Embedding(*tables, 2.0, PAD, norm(bind, half.embedding_norm), self.dropout)

    def describe(self, bind):
        encoder, decoder = (
            half and Side(self.describe_embedding(half, bind), self.describe_stack(half, bind))
            for half in (self.encoder, self.decoder)
        )
        return Model(encoder, decoder, linear(bind, self.projection))

    def parameter_groups(self):
        return parameter_groups(self.describe)

    def step(self, **options):
        return TrainingStep(self, self.describe, Smoothing.over_all(EPSILON, self.projection.out_features), **options)


def sentences(source_lengths, target_lengths, vocabulary=37, seed=0):
    """Padded source (on the left), decoder input and target."""
    generator = torch.Generator().manual_seed(seed)

    def padded(lengths):
        ids = torch.randint(PAD + 1, vocabulary, (len(lengths), max(lengths)), generator=generator)
        return ids.masked_fill(torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None], PAD)

    return padded(source_lengths).flip(1), padded(target_lengths), padded(target_lengths)


def gradients(model):
    """All gradients as one float64 vector on the CPU."""
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return torch.cat([part.flatten().double().cpu() for part in parts])
