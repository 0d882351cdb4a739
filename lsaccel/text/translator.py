"""Translate raw sentences. A second thread encodes, batches and decodes text while the first one searches."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from fairseq import utils
from fairseq.dataclass.configs import FairseqConfig, GenerationConfig

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.generation.settings import MAX_LEN_A, MAX_LEN_B, cap_each_sentence, check_length_penalty
from lsaccel.text.ensemble import Ensemble
from lsaccel.text.progress import in_batches, progress_bar, remark
from lsaccel.text.reading import clean
from lsaccel.text.segmenting import split_to_fit

_PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Sample = dict[str, Any]  # a batch, as fairseq's data sets make them
Beam = list[tuple[list[int], float]]  # a sentence's best hypotheses: tokens, and score


class Translation(NamedTuple):
    text: str
    score: float  # the log-probability in bits, divided by length ** lenpen, as fairseq-generate prints it


@dataclass(frozen=True)
class Sampling:
    """Draw each piece at random: from the `top_k` likeliest, from the fewest that add up to `top_p`, or from all."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 1


@dataclass(frozen=True)
class _Buffer:
    """Consecutive lines, ready for the model. A line has one part, or none if it is blank, or more if it is long."""

    first_line: int
    parts_per_line: list[int]
    batches: list[Sample]


class Translator:
    def __init__(
        self,
        ensemble: Ensemble,
        *,
        beam: int = 5,
        nbest: int = 1,
        lenpen: float = 1.0,
        max_tokens: int = 4096,
        precision: str = "fp32",
        cpu: bool = False,
        sampling: Sampling | None = None,
    ) -> None:
        """With `sampling`, `beam` is the number of samples that are drawn for each sentence."""
        dictionary = ensemble.task.target_dictionary
        check_length_penalty(lenpen)
        if beam >= len(dictionary):  # fairseq would narrow it without a word
            raise UserError(f"--beam and --nbest must be below {len(dictionary):,}, the size of the vocabulary")
        self._ensemble, self._task = ensemble, ensemble.task
        self._nbest, self._max_tokens, self._precision = nbest, max_tokens, precision
        self._device = torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")
        self._models = [model.to(self._device, _PRECISIONS[precision]) for model in ensemble.models]
        search = GenerationConfig(beam=beam, nbest=nbest, lenpen=lenpen, max_len_a=MAX_LEN_A, max_len_b=MAX_LEN_B)
        if sampling is not None:
            search.sampling, search.temperature = True, sampling.temperature
            search.sampling_topk = min(sampling.top_k, len(dictionary)) if sampling.top_k else -1
            search.sampling_topp = sampling.top_p or -1.0
        for model in self._models:
            model.prepare_for_inference_(FairseqConfig(generation=search))  # this puts in the fused model
        self._generator = self._task.build_generator(self._models, search)
        # The cap of a task's own search follows the batch, so there each batch gets one length.
        self._one_length = not cap_each_sentence(self._generator, dictionary)
        if sampling is not None:
            utils.set_torch_seed(sampling.seed)
        self._marks = {
            dictionary.bos(),
            dictionary.eos(),
            *getattr(self._generator, "symbols_to_strip_from_output", ()),
        }
        limits = (model.max_positions() for model in self._models)
        positions = utils.resolve_max_positions(self._task.max_positions(), *limits)
        self._longest_source = max(1, min(positions) - 2)  # room for the end mark and a language tag

    def translate(
        self, lines: Iterable[str], total: int | None = None, buffer_lines: int = 2000
    ) -> Iterator[list[list[Translation]]]:
        """Yield up to `buffer_lines` lines at a time, each as its best translations. A blank line stays blank.

        With a `total`, the lines are all at hand, and the next ones are encoded during the search. Without, waiting
        for them could hold back translations that someone is waiting for.
        """
        with ThreadPoolExecutor(max_workers=1) as worker:
            waiting, first_line = [], 1
            for batch in in_batches(lines, buffer_lines, len):
                waiting.append(worker.submit(self._prepare, batch, first_line))
                first_line += len(batch)
                if total is None or len(waiting) > 1:
                    yield self._translate_buffer(waiting.pop(0).result(), total, worker)
            for buffer in waiting:
                yield self._translate_buffer(buffer.result(), total, worker)

    def _prepare(self, lines: list[str], first_line: int) -> _Buffer:
        encoded = self._ensemble.source.encode(list(map(clean, lines)))
        parts = [self._split(ids, number) for number, ids in enumerate(encoded, start=first_line)]
        end = self._task.source_dictionary.eos()
        sources = [torch.tensor([*part, end]) for line in parts for part in line]
        lengths = [len(source) for source in sources]
        batches = []
        if sources:
            dataset = self._task.build_dataset_for_inference(sources, lengths)
            for indices in _batches_by_length(lengths, self._max_tokens, same_length=self._one_length):
                batches.append(dataset.collater([dataset[index] for index in indices]))
        return _Buffer(first_line, list(map(len, parts)), batches)

    def _split(self, ids: list[int], number: int) -> list[list[int]]:
        if len(ids) <= self._longest_source:
            return [ids] if ids else []
        parts = split_to_fit([self._ensemble.source.symbols[index] for index in ids], self._longest_source)
        remark(
            f"line {number} has {len(ids)} pieces and the model takes {self._longest_source}: "
            f"translating it in {len(parts)} parts"
        )
        remaining = iter(ids)
        return [list(itertools.islice(remaining, len(part))) for part in parts]

    def _translate_buffer(self, buffer: _Buffer, total: int | None, worker: Executor) -> list[list[Translation]]:
        last_line = buffer.first_line + len(buffer.parts_per_line) - 1
        label = f"translating {buffer.first_line:,}-{last_line:,}" + (f" of {total:,}" if total else "")
        decoding = []
        with progress_bar(label, "sentences", sum(buffer.parts_per_line)) as bar:
            for sample in buffer.batches:
                decoding.append(worker.submit(self._decode, sample["id"].tolist(), self._search(sample)))
                bar.update(len(sample["id"]))
        translated = dict(entry for batch in decoding for entry in batch.result())
        parts = (translated[index] for index in range(len(translated)))
        return [_join(list(itertools.islice(parts, count))) for count in buffer.parts_per_line]

    def _search(self, sample: Sample) -> list[Beam]:
        """All use of the GPU is here, on one thread: another's CUDA calls would break the capture of a graph."""
        try:
            on_device = utils.move_to_cuda(sample) if self._device.type == "cuda" else sample
            beams = [
                beam[: self._nbest] for beam in self._task.inference_step(self._generator, self._models, on_device)
            ]
        except torch.cuda.OutOfMemoryError:
            raise UserError("the GPU ran out of memory. Lower --max-tokens or --beam") from None
        except RuntimeError as error:
            if "allocate memory" not in str(error):
                raise
            raise UserError("the machine ran out of memory. Lower --max-tokens or --beam") from None
        except AssertionError as error:
            # fairseq's search asserts `step < max_len`, with those numbers, when no hypothesis has a finite score.
            if not all(part.isdecimal() for part in str(error).split(" < ")):
                raise
            beams = [[]]
        if not all(beams):
            advice = "Its values overflow in fp16: use --bf16, or neither" if self._precision == "fp16" else ""
            raise UserError(f"the model's scores are not finite. {advice or 'Use an earlier checkpoint'}")
        hypotheses = [hypothesis for beam in beams for hypothesis in beam]
        tokens = iter(torch.cat([hypothesis["tokens"] for hypothesis in hypotheses]).tolist())  # in one transfer
        scores = iter(torch.stack([torch.as_tensor(hypothesis["score"]) for hypothesis in hypotheses]).tolist())
        return [[(list(itertools.islice(tokens, len(it["tokens"]))), next(scores)) for it in beam] for beam in beams]

    def _decode(self, indices: list[int], beams: list[Beam]) -> list[tuple[int, list[Translation]]]:
        def translation(tokens: list[int], score: float) -> Translation:
            text = self._ensemble.target.decode(token for token in tokens if token not in self._marks)
            return Translation(clean(text), score / math.log(2))

        return [(index, list(itertools.starmap(translation, beam))) for index, beam in zip(indices, beams, strict=True)]


def _join(parts: list[list[Translation]]) -> list[Translation]:
    """A line's n-th translation joins the n-th of each of its parts."""
    if len(parts) < 2:
        return parts[0] if parts else [Translation("", 0.0)]
    return [
        Translation(_joined_text([part.text for part in rank]), statistics.fmean(part.score for part in rank))
        for rank in zip(*parts, strict=False)
    ]


def _joined_text(texts: list[str]) -> str:
    """Chinese and Japanese put no space after their punctuation."""
    return clean("".join(text if text.endswith(tuple("。！？，、；：")) else f"{text} " for text in texts))


def _batches_by_length(lengths: Sequence[int], max_tokens: int, same_length: bool) -> Iterator[list[int]]:
    """Unlike fairseq's batching, this gives a sentence above `max_tokens` a batch of its own instead of failing."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        full = (len(batch) + 1) * lengths[index] > max_tokens
        if batch and (full or (same_length and lengths[index] != lengths[batch[0]])):
            yield batch
            batch = []
        batch.append(index)
    yield batch
