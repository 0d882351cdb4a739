"""Hugging Face transformers on lsaccel's engine: import `Seq2SeqTrainer` from here, or `convert` a model."""

from lsaccel.hf_ext.versions import check_versions

check_versions()

from lsaccel.hf_ext.converting import convert  # noqa: E402
from lsaccel.hf_ext.trainer import Seq2SeqTrainer  # noqa: E402

__all__ = ["Seq2SeqTrainer", "convert"]
