"""Translate raw sentences with a fairseq checkpoint and its SentencePiece model."""

import argparse
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils, models, tasks, utils
from fairseq.dataclass.configs import FairseqConfig, GenerationConfig
from fairseq.tasks.translation import TranslationTask
from sentencepiece import SentencePieceProcessor

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import activate
from lsaccel.text.locating import find_data_folder, load_pieces
from lsaccel.text.progress import in_batches, progress_bar, remark
from lsaccel.text.reading import clean
from lsaccel.text.segmenting import split_to_fit

_PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Translator:
    def __init__(
        self,
        checkpoint: Path,
        *,
        data: Path | None = None,
        sentencepiece_model: Path | None = None,
        user_dir: Path | None = None,
        beam: int = 5,
        lenpen: float = 1.0,
        max_tokens: int = 4096,
        precision: str = "fp32",
        cpu: bool = False,
    ) -> None:
        activate()
        if user_dir is not None:
            if not user_dir.exists():
                raise UserError(f"--user-dir {user_dir} does not exist")
            utils.import_user_module(argparse.Namespace(user_dir=str(user_dir)))
        self._task, model, data = _load(checkpoint, data)
        self._pieces: SentencePieceProcessor = load_pieces(sentencepiece_model, data, self._task.source_dictionary)
        self._device = torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")
        self._model = model.to(self._device, _PRECISIONS[precision])
        self._max_tokens = max_tokens
        # fairseq's default stops every translation at 200 pieces, however long its source is.
        search = GenerationConfig(beam=beam, lenpen=lenpen, max_len_a=2, max_len_b=30)
        self._model.prepare_for_inference_(FairseqConfig(generation=search))  # this puts in the fused model
        self._generator = self._task.build_generator([self._model], search)
        positions = utils.resolve_max_positions(self._task.max_positions(), self._model.max_positions())
        self._longest_source = max(1, min(positions) - 2)  # room for the end mark and mBART's language tag

    @property
    def target_lang(self) -> str:
        return self._task.cfg.target_lang

    def translate(
        self, lines: Iterable[str], total: int | None = None, buffer_lines: int = 2000
    ) -> Iterator[list[str]]:
        """Yield the translations of `buffer_lines` lines at a time: one for each line, blank for a blank one."""
        done = 0
        for batch in in_batches(lines, buffer_lines):
            parts = [self._encode(line, done + number) for number, line in enumerate(batch, start=1)]
            label = f"translating {done + 1:,}-{done + len(batch):,}" + (f" of {total:,}" if total else "")
            translated = iter(self._generate([part for line in parts for part in line], label))
            done += len(batch)
            yield [clean(" ".join(next(translated) for _ in line)) for line in parts]

    def _encode(self, line: str, number: int) -> list[torch.Tensor]:
        pieces = self._pieces.encode(clean(line), out_type=str)
        parts = split_to_fit(pieces, self._longest_source)
        if len(parts) > 1:
            remark(
                f"line {number} has {len(pieces)} pieces and the model takes {self._longest_source}: "
                f"translating it in {len(parts)} parts"
            )
        dictionary = self._task.source_dictionary
        return [torch.tensor([*map(dictionary.index, part), dictionary.eos()]) for part in parts]

    def _generate(self, sources: list[torch.Tensor], label: str) -> list[str]:
        if not sources:
            return []
        lengths = [len(source) for source in sources]
        dataset = self._task.build_dataset_for_inference(sources, lengths)
        translations = [""] * len(sources)
        with progress_bar(label, "sentences", len(sources)) as bar:
            for indices in _batches_by_length(lengths, self._max_tokens):
                sample = dataset.collater([dataset[index] for index in indices])
                if self._device.type == "cuda":
                    sample = utils.move_to_cuda(sample)
                try:
                    beams = self._task.inference_step(self._generator, [self._model], sample)
                except torch.cuda.OutOfMemoryError:
                    raise UserError("the GPU ran out of memory. Lower --max-tokens or --beam") from None
                for index, beam in zip(sample["id"].tolist(), beams, strict=True):
                    translations[index] = self._decode(beam[0]["tokens"].tolist())
                bar.update(len(indices))
        return translations

    def _decode(self, tokens: list[int]) -> str:
        dictionary = self._task.target_dictionary
        marks = {dictionary.bos(), dictionary.eos(), *self._generator.symbols_to_strip_from_output}
        return self._pieces.decode_pieces([dictionary[token] for token in tokens if token not in marks])


def _batches_by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Unlike fairseq's batching, this gives a sentence above `max_tokens` a batch of its own instead of failing."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _load(checkpoint: Path, data: Path | None) -> tuple[Any, Any, Path]:
    """The checkpoint's task and model, and the folder that its dictionaries came from."""
    try:
        state = checkpoint_utils.load_checkpoint_to_cpu(str(checkpoint))
        settings, model_settings = state["cfg"].task, state["cfg"].model
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{checkpoint} is not a fairseq checkpoint: it has no training configuration") from None
    task_name = _registered_name(settings, "task", tasks.TASK_REGISTRY, checkpoint)
    if not issubclass(tasks.TASK_REGISTRY[task_name], TranslationTask):
        raise UserError(f"{checkpoint} is for --task {task_name}, not for one language pair. Use fairseq-generate")
    _registered_name(model_settings, "arch", {*models.ARCH_MODEL_REGISTRY, *models.MODEL_REGISTRY}, checkpoint)

    data = data or find_data_folder(checkpoint, Path(settings.data.split(os.pathsep)[0]))
    if not any(data.glob("dict.*.txt")):
        raise UserError(f"{data} is not a fairseq data folder: it has no dict.*.txt")
    settings.data = str(data)
    if getattr(settings, "eval_bleu", False):  # or building the model would need training's detokenizer
        settings.eval_bleu = False
    if state.get("args") is not None:  # fairseq prefers this older copy of the settings where there is one
        state["args"].data = str(data)
    task = tasks.setup_task(settings)
    _check_vocabulary(state["model"], task, checkpoint, data)
    (model,), _, _ = checkpoint_utils.load_model_ensemble_and_task([str(checkpoint)], task=task, state=state)
    return task, model, data


def _registered_name(settings: Any, flag: str, registry: Container[str], checkpoint: Path) -> str:
    name = str(getattr(settings, "_name", None) or getattr(settings, flag, None))
    if name not in registry:
        raise UserError(f"{checkpoint} needs --{flag} {name}, which is not fairseq's. Pass its folder as --user-dir")
    return name


def _check_vocabulary(weights: dict[str, torch.Tensor], task: Any, checkpoint: Path, data: Path) -> None:
    for side, dictionary in (("encoder", task.source_dictionary), ("decoder", task.target_dictionary)):
        table = weights.get(f"{side}.embed_tokens.weight")
        if table is not None and len(table) != len(dictionary):
            raise UserError(
                f"{checkpoint} has a vocabulary of {len(table)} but {data} has one of {len(dictionary)}. "
                "Pass the folder that it was trained on as --data"
            )
