"""Everything that the plug-in replaces in fairseq, and why.

The repairs that stock fairseq needs even without the plug-in are in `lsaccel_startup`. Of PyTorch, only
`torch.kl_div` is replaced, and only while `trainer.update` runs a batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import fairseq
from fairseq import checkpoint_utils
from fairseq.data import Dictionary, data_utils
from fairseq.data.multilingual.multilingual_data_manager import MultilingualDatasetManager
from fairseq.dataclass import utils as dataclass_utils
from fairseq.distributed import utils as distributed_utils
from fairseq.models import BaseFairseqModel
from fairseq.optim import AMPOptimizer
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from lsaccel.fairseq_ext import inherited_flags, multilingual, options, process_groups, replacing
from lsaccel.fairseq_ext.checkpoint import appended, loading, optimizer_state, progress
from lsaccel.fairseq_ext.checkpoint.saving import background, folder_lock
from lsaccel.fairseq_ext.generation import bleu, search
from lsaccel.fairseq_ext.trainer import amp_optimizer, setup, shortcuts


class Patch(NamedTuple):
    owner: object  # a module or a class
    name: str
    wrap: Callable[[Any], Callable[..., Any]]  # takes fairseq's function, and returns the one to stand in its place
    reason: str


PATCHES = (
    Patch(
        fairseq.options,
        "parse_args_and_arch",
        options.wrap_parse_args_and_arch,
        "Adds lsaccel's flags, and keeps --bf16 from meaning a TPU.",
    ),
    Patch(
        fairseq.options,
        "parse_args_and_arch",
        inherited_flags.wrap_parse_args_and_arch,
        "Takes the architecture, task and language tags from the checkpoint that a command names.",
    ),
    Patch(
        dataclass_utils,
        "override_module_args",
        options.wrap_override_module_args,
        "Carries lsaccel's flags into the configuration.",
    ),
    Patch(
        distributed_utils,
        "call_main",
        setup.wrap_call_main,
        "Refuses sharded training, which fairseq acts on before there is a trainer.",
    ),
    Patch(
        distributed_utils,
        "call_main",
        process_groups.wrap_call_main,
        "It leaves gloo's threads running, and they can abort the process as it exits.",
    ),
    Patch(
        Trainer,
        "__init__",
        setup.wrap_init,
        "Fuses the model and the criterion once the task has built them, and brings in FusedTrainer.",
    ),
    Patch(
        Trainer,
        "_build_optimizer",
        setup.wrap_build_optimizer,
        "Builds the fused optimizer, and lets either kind resume from the other's state.",
    ),
    Patch(
        Trainer,
        "state_dict",
        optimizer_state.wrap_state_dict,
        "Adds what an exact resume needs: master weights, the loss scaler's counters and the parameters' names.",
    ),
    Patch(
        Trainer,
        "state_dict",
        loading.wrap_state_dict,
        "Records the vocabulary and the languages.",
    ),
    Patch(
        Trainer,
        "load_checkpoint",
        loading.wrap_load_checkpoint,
        "Refuses another vocabulary or another optimizer's state, and grows the tables for appended entries.",
    ),
    Patch(
        checkpoint_utils,
        "load_model_ensemble_and_task",
        loading.wrap_load_ensemble,
        "Refuses another vocabulary for inference.",
    ),
    Patch(
        FairseqTask,
        "build_bpe",
        loading.wrap_build_bpe,
        "Refuses another SentencePiece model, which fairseq-interactive opens after the checkpoint.",
    ),
    Patch(
        data_utils,
        "load_indexed_dataset",
        appended.wrap_load_indexed_dataset,
        "Reads ids that were appended to the dictionary after training as unknown.",
    ),
    Patch(
        checkpoint_utils,
        "save_checkpoint",
        background.wrap_save_checkpoint,
        "Ranks NaN as the worst score. Takes a snapshot, and writes, copies and prunes in the background.",
    ),
    Patch(
        distributed_utils,
        "call_main",
        background.wrap_call_main,
        "Waits for the last checkpoint before a command ends.",
    ),
    Patch(
        checkpoint_utils,
        "load_checkpoint_to_cpu",
        background.after_pending_save,
        "Waits for a checkpoint that is still being written.",
    ),
    Patch(
        Trainer,
        "state_dict",
        progress.wrap_state_dict,
        "Records how long the validation score has failed to improve.",
    ),
    Patch(
        checkpoint_utils,
        "load_checkpoint",
        progress.wrap_load_checkpoint,
        "Makes a resumed run stop where the uninterrupted one would, and a finished one do nothing.",
    ),
    Patch(
        checkpoint_utils,
        "load_checkpoint",
        folder_lock.wrap_load_checkpoint,
        "Refuses a --save-dir that another run is using.",
    ),
    Patch(
        AMPOptimizer,
        "__init__",
        amp_optimizer.wrap_init,
        "It takes its first loss scale, and the scale's window, from the wrong flags.",
    ),
    Patch(
        AMPOptimizer,
        "clip_grad_norm",
        amp_optimizer.wrap_clip_grad_norm,
        "Gradients that it unscales for clipping are unscaled again by its step.",
    ),
    Patch(
        Trainer,
        "state_dict",
        amp_optimizer.wrap_state_dict,
        "Records --amp's loss scale.",
    ),
    Patch(
        Trainer,
        "load_checkpoint",
        amp_optimizer.wrap_load_checkpoint,
        "Restores --amp's loss scale.",
    ),
    Patch(
        BaseFairseqModel,
        "prepare_for_inference_",
        replacing.wrap_prepare_for_inference,
        "Fuses a model that was loaded for generation.",
    ),
    Patch(
        SequenceGenerator,
        "_generate",
        search.wrap_generate,
        "Runs a fused model's greedy and beam search on the device, from graphs.",
    ),
    Patch(
        TranslationTask,
        "_inference_with_bleu",
        bleu.wrap_inference_with_bleu,
        "Scores decoded text, with the target language's tokenizer.",
    ),
    *(
        Patch(task, name, wrap, "Validates with BLEU and chrF, for each language pair.")
        for task in (TranslationTask, multilingual.Task)
        for name, wrap in (
            ("build_model", bleu.wrap_build_model),
            ("valid_step", bleu.wrap_valid_step),
            ("reduce_metrics", bleu.wrap_reduce_metrics),
        )
    ),
    Patch(
        MultilingualDatasetManager,
        "load_into_concat_dataset",
        multilingual.wrap_load_into_concat_dataset,
        "Marks each validation sentence with its language pair.",
    ),
    Patch(
        Dictionary,
        "string",
        bleu.wrap_string,
        "It makes and compares a tensor for each token, which takes longer than the search.",
    ),
    Patch(
        DictConfig,
        "__getattr__",
        shortcuts.wrap_config_getattr,
        "The training loop reads dozens of settings an update, and OmegaConf validates each read.",
    ),
)


def apply() -> None:
    for owner, name, wrap, _ in PATCHES:
        stock = getattr(owner, name)
        setattr(owner, name, functools.wraps(stock)(wrap(stock)))
