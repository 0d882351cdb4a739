"""Searches on the device. A whole step is one graph, and the host only watches how many sentences are left."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from lsaccel.blocks.decoding import StateShape
from lsaccel.blocks.model import Model
from lsaccel.engine.backend import TorchBackend, draw_seed
from lsaccel.engine.decoding.decoder import Decoder, Sources, step_layout
from lsaccel.engine.decoding.results import Found
from lsaccel.engine.decoding.weights import PresentWeights
from lsaccel.engine.decoding.workspace import Workspace
from lsaccel.engine.graphs.capture import capturer_for
from lsaccel.engine.params.weights import Bind
from lsaccel.errors import UserError
from lsaccel.ops.contract import CHUNK, ceil_div, wide
from lsaccel.ops.decoding.beams import MOST_BEAM, close_step, open_step
from lsaccel.ops.decoding.candidates import best_tokens, mix_probabilities
from lsaccel.ops.decoding.history import extend_ancestry, mean_attention
from lsaccel.ops.decoding.sampling import draw_token
from lsaccel.ops.decoding.tables import NEXT_ENTRY, REMAINING, Rules, Tables

# For each sentence at the start. Most batches fit, and so need not capture their graphs again.
_FIRST_STEPS, _FIRST_SOURCE_TOKENS = 24, 32


class Search:
    """Searches with one model, or with the mean probabilities of several, and keeps its memory and graphs."""

    def __init__(self, describers: Sequence[Callable[[Bind], Model]]) -> None:
        self._weights = [PresentWeights(describe) for describe in describers]
        self._models: list[Model] = []
        self._workspace: Workspace | None = None
        self._lock = threading.Lock()  # threads share the workspace

    @property
    def nbytes(self) -> int:
        return 0 if self._workspace is None else self._workspace.nbytes

    def make_way(self) -> None:
        """Gives up the memory and the graphs, unless the device has plenty left for other work."""
        if self._workspace is not None and self._workspace.is_in_the_way():
            self._workspace, self._models = None, []
            for weights in self._weights:
                weights.forget()

    def __call__(
        self,
        rules: Rules,
        first_tokens: np.ndarray,
        max_tokens: np.ndarray | int,
        like: torch.Tensor,
        memories: Sequence[torch.Tensor] = (),
        real: np.ndarray | None = None,
        prefixes: np.ndarray | None = None,
        attention: bool = False,
    ) -> Found:
        """Continues each of `first_tokens [sentences]` by at most `max_tokens`, in the device and dtype of `like`.

        `memories` has each model's `[sentences, length, width]` source, and `real` is their mask. `prefixes` holds
        tokens to force, or -1. With `attention`, the result has the last layer's attention to the source.
        Sampling takes its seed from PyTorch's generator for the device.
        """
        if real is None and memories:
            real = np.ones(memories[0].shape[:2], bool)
        batch = len(first_tokens)
        caps = np.broadcast_to(max_tokens, (batch,))
        prefixes = np.zeros((batch, 0), np.int32) if prefixes is None else prefixes
        with self._lock:
            models = [weights.describe(like.dtype) for weights in self._weights]
            if self._workspace is None or models != self._models:
                self._workspace, self._models = Workspace(like.device), models
            workspace = self._workspace
            run = _Run(workspace, models, workspace.backend.dtype(like), rules, real, attention)
            run.check(np.asarray(first_tokens), caps, prefixes, len(memories))
            try:
                with workspace.in_use():
                    run.start(first_tokens, caps, prefixes, memories)
                    return run.finish(batch, int(caps.max(initial=0)))
            except BaseException:
                self._workspace = None  # it may be half grown, and after running out of memory it is in the way
                raise


class _Run:
    """One batch's search."""

    def __init__(
        self,
        workspace: Workspace,
        models: Sequence[Model],
        dtype: str,
        rules: Rules,
        real: np.ndarray | None,
        attention: bool,
    ) -> None:
        # Each sample is searched as a sentence of its own, and shares the keys and values of the source.
        self._samples = 1 if rules.sampling is None else rules.beam
        self._workspace, self._rules = workspace, rules if rules.sampling is None else rules._replace(beam=1)
        self._decoders = [Decoder(model.decoder, dtype, number) for number, model in enumerate(models)]
        self._models = models
        self._vocabulary = models[0].head.outputs
        self._sources = None if real is None else Sources(real)
        self._attending = [each for each in self._decoders if attention and each.cross_heads(-1) is not None]
        self._ban_width = max(map(len, rules.bans), default=1)

    def check(self, first_tokens: np.ndarray, caps: np.ndarray, prefixes: np.ndarray, memories: int) -> None:
        rules, vocabulary = self._rules, self._vocabulary
        if not 1 <= (beam := rules.beam * self._samples) <= MOST_BEAM:
            raise UserError(f"The beam must be between 1 and {MOST_BEAM}, but is {beam}.")
        if not rules.temperature > 0 or (caps < 1).any() or not all(rules.banned):
            raise ValueError("the temperature and the length caps must be positive, and no banned sequence empty")
        if any(model.head.outputs != vocabulary for model in self._models):
            raise UserError("The models of an ensemble must have the same target vocabulary, but their sizes differ.")
        named = [
            0 if rules.end == -1 else rules.end,
            rules.last_token or 0,
            max(rules.penalised[0], 0),
            *(x for ban in rules.bans for x in ban),
        ]
        ids = np.concatenate([first_tokens, prefixes[prefixes >= 0], named])
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise UserError(f"The target token id {outside[0]} is outside the vocabulary of {vocabulary}.")
        if memories < len(self._decoders) and any(each.side.stack.memory is not None for each in self._decoders):
            raise ValueError("each decoder that attends to a source needs one")

    def start(
        self, first_tokens: np.ndarray, caps: np.ndarray, prefixes: np.ndarray, memories: Sequence[torch.Tensor]
    ) -> None:
        workspace, sources, beam = self._workspace, self._sources, self._rules.beam
        spans = np.zeros((len(first_tokens), 2)) if sources is None else sources.spans
        first_tokens, caps, prefixes, spans = (
            np.repeat(each, self._samples, axis=0) for each in (first_tokens, caps, prefixes, spans)
        )
        batch = len(first_tokens)
        rows = workspace.capacity(batch * beam)
        entries = rows * min(_FIRST_STEPS, int(caps.max(initial=1)))
        workspace.grow(rows=rows, sentences=rows // beam, entries=entries, prefix_width=prefixes.shape[1])
        if sources is not None:
            workspace.grow(source_rows=max(sources.rows, batch * _FIRST_SOURCE_TOKENS), source_length=sources.longest)
        workspace.arrange(self._layout(), keep=False)
        for decoder, memory in zip(self._decoders, memories, strict=False):
            if sources is not None and decoder.side.stack.memory is not None:
                decoder.read_source(workspace, memory, sources)

        if self._rules.sampling is not None:
            workspace.tensors["seed"].copy_(draw_seed(workspace.device))
        choices = np.full((batch, beam, 2), -1)
        choices[:, 0, 0], choices[:, 0, 1] = 0, first_tokens  # all hypotheses would be the same, so there is one
        banned = [(-1,) * (self._ban_width - len(ban)) + tuple(ban) for ban in self._rules.bans]
        for name, array in {
            "sentences": np.column_stack([spans, np.full(batch, prefixes.shape[1]), caps, np.zeros(batch)]),
            "prefixes": prefixes,
            "banned": np.array(banned).reshape(-1, self._ban_width),
            "progress": np.array([0, batch, 0, batch]),
            "survivors": np.arange(batch),
            "choices": choices.reshape(-1, 2),
            "choice_totals": np.zeros(batch * beam),
            "choice_entries": np.full(batch * beam, -1),
        }.items():
            workspace.upload(name, array)

    def finish(self, batch: int, most_steps: int) -> Found:
        workspace, beam = self._workspace, self._rules.beam
        watch, remaining, used = _Watch(workspace), batch * self._samples, 0
        for step in range(most_steps):
            if not remaining:
                break
            self._check_position(step)
            if workspace.grow(entries=used + (watch.unread + 1) * remaining * beam, steps=step + 1):
                workspace.arrange(self._layout(), keep=True)
            slots = workspace.capacity(remaining * beam) // beam
            key = (self._rules, bool(self._attending), slots)
            workspace.run(key, lambda backend, slots=slots: self._step(backend, slots))  # type: ignore[misc]
            if (progress := watch.after_step()) is not None:
                remaining, used = progress[REMAINING], progress[NEXT_ENTRY]
        attended = self._sources if self._attending else None
        return Found(workspace, self._tables(), (batch, self._samples, beam), attended)

    def _check_position(self, step: int) -> None:
        fits = all(decoder.has_position(step) for decoder in self._decoders)
        # The host runs a step ahead, so the search may have ended in time.
        if not fits and self._workspace.tensors["progress"][REMAINING].item():
            raise UserError(f"The model has positions for {step} target tokens. Lower the maximum length.")

    def _layout(self) -> dict[Hashable, StateShape]:
        sizes = self._workspace.sizes
        layout = step_layout(sizes) | {
            "sentences": ((sizes.sentences, 5), "int32"),
            "prefixes": ((sizes.sentences, sizes.prefix_width), "int32"),
            "banned": ((max(len(self._rules.bans), 1), self._ban_width), "int32"),
            "progress": ((4,), "int32"),
            "seed": ((1,), "int64"),
            "survivors": ((sizes.sentences,), "int32"),
            "choices": ((sizes.rows, 2), "int32"),
            "choice_totals": ((sizes.rows,), "float32"),
            "choice_entries": ((sizes.rows,), "int32"),
            "slots": ((sizes.sentences,), "int32"),
            "links": ((sizes.entries, 2), "int32"),
            "totals": ((sizes.entries,), "float32"),
            "endings": ((sizes.rows, 3), "int32"),
            "ending_scores": ((sizes.rows, 2), "float32"),
        }
        if self._attending:
            layout["attention"] = (sizes.entries, sizes.source_length), wide(self._decoders[0].dtype)
        for decoder in self._decoders:
            layout |= decoder.layout(sizes)
        return layout

    def _tables(self) -> Tables:
        return Tables(*(self._workspace.tensors[name] for name in Tables._fields))

    def _step(self, backend: TorchBackend, slots: int) -> None:
        tables, rules, rows = self._tables(), self._rules, slots * self._rules.beam
        entries = tables.entries[:rows]
        open_step(backend, tables, slots, rules.beam)
        extend_ancestry(backend, tables.index, tables.parents[:rows], entries, tables.ancestry)
        logits = self._logits(backend, self._decoders[0], self._models[0], rows)
        if len(self._decoders) > 1:
            mixed = backend.empty(logits.shape, torch.float32)
            mix_probabilities(backend, logits, self._vocabulary, entries, mixed, False, rules.temperature)
            for decoder, model in zip(self._decoders[1:], self._models[1:], strict=True):
                logits = self._logits(backend, decoder, model, rows)
                mix_probabilities(backend, logits, self._vocabulary, entries, mixed, True, rules.temperature)
            logits, rules = mixed, rules._replace(temperature=1.0)
        candidates = best_tokens(backend, logits, self._vocabulary, tables, rules)
        if rules.sampling is not None:
            candidates = draw_token(backend, candidates, tables, rules.sampling, self._workspace.tensors["seed"])
        close_step(backend, candidates, tables, rules)

    def _logits(self, backend: TorchBackend, decoder: Decoder, model: Model, rows: int) -> torch.Tensor:
        tensors = self._workspace.tensors
        layer = len(decoder.side.stack.layers) - 1 if decoder in self._attending else None
        features, scores, _ = decoder.step(backend, self._workspace, rows, scored_layer=layer)
        if scores is not None:
            mean_attention(
                *(backend, scores, tensors["sources"][:rows], tensors["entries"][:rows], tensors["attention"]),
                *(scores.shape[1], 1 / len(self._attending), decoder is not self._attending[0]),
            )
        # Rows of whole chunks let cuBLAS, and the kernel that reads them, move 16 bytes at a time.
        logits = backend.empty((rows, CHUNK * ceil_div(self._vocabulary, CHUNK)), features.dtype)
        features = features if model.feature_scale == 1 else features * model.feature_scale
        model.head.forward(backend, features, into=logits[:, : self._vocabulary])
        return logits


class _Watch:
    """Reads the search's progress. With graphs it reads a step late, so the device never waits for the host."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lag = 0 if capturer_for(workspace.device) is None else 1
        self._pending: collections.deque[tuple[torch.Tensor, torch.cuda.Event | None]] = collections.deque()

    @property
    def unread(self) -> int:
        return len(self._pending)

    def after_step(self) -> list[int] | None:
        progress = self._workspace.tensors["progress"]
        snapshot = progress.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.current_stream(progress.device).record_event() if progress.is_cuda else None
        self._pending.append((snapshot, copied))
        if len(self._pending) <= self._lag:
            return None
        snapshot, copied = self._pending.popleft()
        if copied is not None:
            copied.synchronize()
        return snapshot.tolist()
