"""Hugging Face transformers on lsaccel's engine: import a trainer from here, or `convert` a model."""

from lsaccel.hf_ext.log import show_log
from lsaccel.hf_ext.versions import check_versions

check_versions()
show_log()

from lsaccel.hf_ext.converting import convert  # noqa: E402
from lsaccel.hf_ext.trainer import Seq2SeqTrainer, Trainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer", "convert"]
