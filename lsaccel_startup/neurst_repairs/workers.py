"""Makes NeurST's `multi_worker_mirrored` train one model on several machines, as `mirrored` does on one.

NeurST creates TensorFlow's strategy but leaves each worker to shuffle, restore and save by itself.
"""

from __future__ import annotations

import functools
import json
import os
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from neurst.exps.sequence_evaluator import SequenceEvaluator
from neurst.exps.sequence_generator import SequenceGenerator
from neurst.exps.trainer import Trainer
from neurst.training import callbacks, distribution_utils, training_utils
from neurst.utils import checkpoints, compat
from neurst.utils.configurable import ModelConfigs

_STRATEGY = "multi_worker_mirrored"


def install() -> None:
    stock = distribution_utils.get_distribution_strategy

    @functools.wraps(stock)
    def get_distribution_strategy(distribution_strategy: str | None = "mirrored", **options: Any) -> Any:
        if str(distribution_strategy).lower() != _STRATEGY:
            return stock(distribution_strategy, **options)
        if "TF_CONFIG" in os.environ and "WORKER_HOSTS" not in os.environ:
            options = _cluster_from(json.loads(os.environ["TF_CONFIG"])) | options
        strategy = stock(distribution_strategy, **options)
        _split_the_same_batches(strategy)
        _start_from_the_chiefs_checkpoint(strategy)
        if compat.get_distributed_worker_setting()[0] != 0:
            _leave_the_files_to_the_chief()
        return strategy

    distribution_utils.get_distribution_strategy = get_distribution_strategy


def _cluster_from(config: dict[str, Any]) -> dict[str, Any]:
    """NeurST's options for the cluster that TensorFlow's own variable describes. Its first worker is the chief."""
    chiefs, workers = (config["cluster"].get(job, []) for job in ("chief", "worker"))
    first = {"chief": 0, "worker": len(chiefs)}[config["task"]["type"]]
    return {"worker_hosts": ",".join(chiefs + workers), "task_index": first + config["task"]["index"]}


def _from_the_chief(strategy: Any, value: Any) -> Any:
    """Every worker must call this. The strategy gives a new variable the chief's initial value."""
    with strategy.scope():
        return tf.Variable(value, trainable=False).numpy()


def _split_the_same_batches(strategy: Any) -> None:
    """Each worker makes every batch and keeps its own share, so all must read the data in one order."""
    stock = training_utils.build_datasets
    options = tf.data.Options()
    options.deterministic = True
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA

    @functools.wraps(stock)
    def build_datasets(*args: Any, **kwargs: Any) -> Any:
        own_seed = random.getrandbits(31)
        # A shuffle takes its seed when it is built. Afterwards the workers' seeds must differ, for dropout.
        tf.random.set_seed(int(_from_the_chief(strategy, np.int64(own_seed))))
        datasets = stock(*args, **kwargs)
        tf.random.set_seed(own_seed + compat.get_distributed_worker_setting()[0])
        return tf.nest.map_structure(lambda dataset: dataset.with_options(options), datasets)

    training_utils.build_datasets = build_datasets


def _start_from_the_chiefs_checkpoint(strategy: Any) -> None:
    """A worker that does not see the chief's folder would otherwise go on from other weights, at another step."""
    stock, stock_load = Trainer._restore_ckpt_or_pretrain, checkpoints.restore_custom_checkpoint

    def load(checkpoint: tf.train.Checkpoint, *args: Any) -> Any:
        # Unlike `restore`, `read` creates no variable, which a worker without a checkpoint would have to create too.
        return stock_load(types.SimpleNamespace(restore=checkpoint.read), *args)

    def restore(trainer: Any) -> None:
        stock(trainer)
        for weight in trainer.model.weights:
            weight.assign(_from_the_chief(strategy, weight.numpy()))
        step = np.int64(compat.get_registered_initial_step())
        compat.register_initial_step(int(_from_the_chief(strategy, step)))

    Trainer._restore_ckpt_or_pretrain, checkpoints.restore_custom_checkpoint = restore, load


def _leave_the_files_to_the_chief() -> None:
    """Workers that share a folder would write over each other. Saving takes no communication, so one is enough."""
    for saver in (
        checkpoints.NameBasedCheckpointManager,
        checkpoints.KeepBestCheckpointSaver,
        checkpoints.AverageCheckpointSaver,
    ):
        saver.save = lambda *args, **kwargs: None
    callbacks.CustomCheckpointCallback.custom_on_train_batch_end = lambda *args, **kwargs: None
    ModelConfigs.dump = staticmethod(lambda *args, **kwargs: None)
    tf.summary.create_file_writer = lambda *args, **kwargs: tf.summary.create_noop_writer()
    for entry in (SequenceGenerator, SequenceEvaluator):
        entry.run = _without_output(entry.run)


def _without_output(stock_run: Callable[[Any], None]) -> Callable[[Any], None]:
    def run(entry: Any) -> None:
        entry._output_file = entry._save_metric = None
        stock_run(entry)

    return run
