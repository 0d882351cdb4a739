"""Runs NeurST commands in processes of their own, forked from one that has already imported TensorFlow."""

import contextlib
import json
import multiprocessing
import os
import random
import re
import runpy
import socket
import sys
import tempfile
from typing import NamedTuple

_WORDS = [f"w{index}" for index in range(12)]
_SENTENCES = [" ".join((_WORDS * 2)[start : start + 4 + start % 3]) for start in range(12)]
_HUNG_SECONDS = 600
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["neurst"])


class Run(NamedTuple):
    returncode: int
    output: str

    @property
    def losses(self):
        return [float(loss) for loss in re.findall(r"'step': .*'loss': ([\w.+-]+)", self.output)]

    @property
    def fused(self):
        return "lsaccel: on the CPU" in self.output


def run(*arguments, module="lsaccel", replicas=1, check=True):
    """`lsaccel neurst ARGUMENTS`, or `python -m MODULE ARGUMENTS`."""
    return _run_together([(module, arguments, replicas, {}, 0)], check)[0]


def run_workers(*commands, variables="TF_CONFIG", check=True):
    """`lsaccel neurst` as one worker for each list of arguments, on loopback. Only the first has the seed of `run`."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in commands]
        hosts = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    jobs = []
    for index, arguments in enumerate(commands):
        config = {"cluster": {"worker": hosts}, "task": {"type": "worker", "index": index}}
        environment = {
            "TF_CONFIG": {"TF_CONFIG": json.dumps(config)},
            "WORKER_HOSTS": {"WORKER_HOSTS": ",".join(hosts), "TASK_ID": str(index)},
        }[variables]
        jobs.append(
            ("lsaccel", [*arguments, "--distribution_strategy", "multi_worker_mirrored"], 1, environment, index)
        )
    return _run_together(jobs, check)


def _run_together(jobs, check):
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.NamedTemporaryFile("r")) for _ in jobs]
        processes = [_CONTEXT.Process(target=_main, args=(*job, log.name)) for job, log in zip(jobs, logs, strict=True)]
        for process in processes:
            process.start()
            stack.callback(process.kill)
        for process in processes:
            process.join(_HUNG_SECONDS)
        results = [Run(process.exitcode, log.read()) for process, log in zip(processes, logs, strict=True)]
    for result in results:
        assert not check or result.returncode == 0, result.output[-6000:]
    return results


def _main(module, arguments, replicas, environment, seed, log):
    import tensorflow as tf
    from neurst.training import distribution_utils

    from lsaccel.cli.main import main

    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    arguments = list(map(str, arguments))
    os.environ.update(environment)
    os.environ["TF_XLA_FLAGS"] = "--tf_xla_cpu_global_jit"  # without it, --enable_xla does nothing on a CPU
    tf.config.set_visible_devices([], "GPU")
    if replicas > 1:  # NeurST would take only GPUs
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * replicas)
        devices = [f"CPU:{index}" for index in range(replicas)]
        distribution_utils.get_distribution_strategy = lambda **_: tf.distribute.MirroredStrategy(devices)
    tf.keras.utils.set_random_seed(seed)
    if module == "lsaccel":
        sys.exit(main(["neurst", *arguments]))
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


def weights(folder):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map() if name.startswith("Seq")}


def write_task(folder):
    """A stock configuration for copying a dozen sentences. Returns its path, and the options of the test set."""
    generator = random.Random(0)
    (folder / "vocabulary").write_text("\n".join(_WORDS))
    for split, count in (("train", 4000), ("test", 21)):
        (folder / split).write_text("\n".join(generator.choices(_SENTENCES, k=count)) + "\n")
    train, test = ({"src_file": str(folder / split), "trg_file": str(folder / split)} for split in ("train", "test"))
    task = {"batch_size": 64, "max_src_len": 8, "max_trg_len": 8, "cache_dataset": True}
    for side in ("src", "trg"):
        task[f"{side}_data_pipeline.class"] = "TextDataPipeline"
        task[f"{side}_data_pipeline.params"] = {"vocab_path": str(folder / "vocabulary")}
    config = {
        "hparams_set": "transformer_32_1e_1d_2h_dp0.0",
        "dtype": "float32",
        "entry.class": "trainer",
        "entry.params": {
            "criterion.class": "label_smoothed_cross_entropy",
            "criterion.params": {"label_smoothing": 0.1},
            "lr_schedule.params": {"warmup_steps": 20, "initial_factor": 0.25},
            "optimizer.params": {"epsilon": 1e-4},
            **{"train_steps": 10, "summary_steps": 1, "save_checkpoint_steps": 10},
        },
        **{"task.class": "translation", "task.params": task},
        **{"dataset.class": "ParallelTextDataset", "dataset.params": train},
    }
    (folder / "train.json").write_text(json.dumps(config))
    return folder / "train.json", test
