"""A complete training loop in plain PyTorch. The model learns to reverse sequences of tokens, then translates some.

Run it with --torch for the same model on torch.nn's layers, loss and fused Adam.
"""

import argparse
import time

import torch

import lsaccel.nn
import lsaccel.optim

PAD, START = 0, 1
LENGTHS = range(16, 33)


class Translator(torch.nn.Module):
    def __init__(self, nn, vocabulary: int, width: int, depth: int, longest: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width, PAD)
        self.positions = torch.nn.Parameter(torch.randn(longest, width))
        heads = max(width // 64, 1)
        self.transformer = nn.Transformer(width, heads, depth, depth, 4 * width, batch_first=True, norm_first=True)
        self.output = torch.nn.Linear(width, vocabulary, bias=False)

    def forward(self, source: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
        length, padding = source.shape[1], source == PAD
        features = self.transformer(
            self.words(source) + self.positions[:length],
            self.words(previous) + self.positions[:length],
            tgt_mask=torch.nn.Transformer.generate_square_subsequent_mask(length, source.device),
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
            tgt_is_causal=True,
        )
        return self.output(features)

    @torch.no_grad()
    def translate(self, source: torch.Tensor) -> torch.Tensor:
        """Greedy search. lsaccel's decoder remembers the earlier tokens; torch's must read them all again."""
        length, padding = source.shape[1], source == PAD
        memory = self.transformer.encoder(self.words(source) + self.positions[:length], src_key_padding_mask=padding)
        decoder, tokens = self.transformer.decoder, torch.full_like(source[:, :1], START)
        fused = isinstance(decoder, lsaccel.nn.TransformerDecoder)
        cache = lsaccel.nn.DecodingCache(decoder, memory, padding) if fused else None
        for position in range(length):
            if cache is not None:
                features = cache.step(self.words(tokens[:, -1]) + self.positions[position])
            else:
                mask = torch.nn.Transformer.generate_square_subsequent_mask(position + 1, source.device)
                previous = self.words(tokens) + self.positions[: position + 1]
                features = decoder(previous, memory, mask, memory_key_padding_mask=padding)[:, -1]
            tokens = torch.cat([tokens, self.output(features).argmax(-1, keepdim=True)], dim=1)
        return tokens[:, 1:].masked_fill(padding, PAD)


def make_batch(tokens: int, vocabulary: int, length: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Source, decoder input and target, padded to `length`."""
    sentences = max(tokens // length, 1)
    remaining = torch.randint(length - 3, length + 1, (sentences, 1)) - 1 - torch.arange(length)
    source = torch.randint(START + 1, vocabulary, (sentences, length)).masked_fill(remaining < 0, PAD)
    target = source.gather(1, remaining.clamp(min=0)).masked_fill(remaining < 0, PAD)
    return source, torch.nn.functional.pad(target[:, :-1], (1, 0), value=START), target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true", help="use torch.nn and torch.optim instead of lsaccel")
    graphs = parser.add_mutually_exclusive_group()
    graphs.add_argument("--graphed", action="store_true", help="replay the whole step from one graph for each shape")
    graphs.add_argument("--no-graphs", action="store_true", help="launch lsaccel's kernels one by one")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=4096, help="in a batch")
    parser.add_argument("--vocabulary", type=int, default=8000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--lr", type=float, default=5e-4)
    args = parser.parse_args()

    torch.manual_seed(1)
    torch.backends.cuda.enable_cudnn_sdp(False)  # torch's cuDNN attention is slow on every new shape
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    nn = torch.nn if args.torch else lsaccel.nn
    model = Translator(nn, args.vocabulary, args.width, args.depth, max(LENGTHS)).to(device)
    if args.no_graphs and not args.torch:
        lsaccel.nn.convert(model, graphs=False)
    criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)
    if args.torch:
        rate = torch.tensor(args.lr, device=device) if args.graphed else args.lr
        optimizer = torch.optim.Adam(
            model.parameters(), rate, (0.9, 0.98), fused=True, capturable=args.graphed and on_gpu
        )
    else:
        optimizer = lsaccel.optim.FusedAdam(model.parameters(), args.lr, (0.9, 0.98))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1.0, (done + 1) / (args.steps / 10)))

    def step(source: torch.Tensor, previous: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = criterion(model(source, previous).flatten(0, 1), target.flatten())
        loss.backward()
        optimizer.step()
        return loss

    run_step = lsaccel.nn.graphed(step) if args.graphed else step
    words, began = 0, time.perf_counter()
    for number in range(1, args.steps + 1):
        batch = make_batch(args.tokens, args.vocabulary, LENGTHS[number % len(LENGTHS)])
        words += int((batch[2] != PAD).sum())
        loss = run_step(*(ids.pin_memory().to(device, non_blocking=True) if on_gpu else ids for ids in batch))
        scheduler.step()
        if number % max(args.steps // 5, 1) == 0:
            value = loss.item()  # waits for the device, so it comes before the clock is read
            print(f"step {number}  loss {value:.3f}  {words / (time.perf_counter() - began):,.0f} words/s")
            words, began = 0, time.perf_counter()

    source, _, target = make_batch(args.tokens, args.vocabulary, min(LENGTHS))
    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        translation = model.eval().translate(source.to(device)).cpu()
    print(f"{source[0].tolist()} -> {translation[0].tolist()}")
    print(f"{(translation == target)[target != PAD].float().mean():.0%} of the translated tokens are right")


if __name__ == "__main__":
    main()
