"""Times NeurST's own trainer on batches that it has seen before. Run it as a module, with the job's JSON file."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

import lsaccel_startup
from lsaccel.errors import UserError


def measure(arguments: list[str], batches: int) -> dict[str, Any]:
    """The time and the running count of target tokens after each pass over the first `batches` batches."""
    lsaccel_startup.install()
    import tensorflow as tf
    from neurst.cli import run_exp
    from neurst.exps import trainer
    from neurst.training import training_utils

    marks: list[tuple[float, float]] = []

    class Stopwatch(trainer.MetricReductionCallback):
        def custom_on_train_batch_end(self, step: int, logs: dict[str, Any]) -> None:
            super().custom_on_train_batch_end(step, logs)
            if step % batches == 0:
                tokens = float(logs["trg_real_tokens"])  # reading it waits for the update
                marks.append((time.perf_counter(), tokens))

    def few_batches(*args: Any, build: Any = training_utils.build_datasets, **kwargs: Any) -> tf.data.Dataset:
        # The seed gives every variant the same batches; the cache keeps reading text out of the timing.
        tf.random.set_seed(0)
        return build(*args, **kwargs).repeat().take(batches).cache()

    trainer.MetricReductionCallback, training_utils.build_datasets = Stopwatch, few_batches
    if "--stock" not in arguments:
        from lsaccel.tf_ext.neurst_plugin import registry

        registry.take_over_stock_names()
    sys.argv[1:] = [word for word in arguments if word != "--stock"]
    try:
        run_exp.cli_main()
    except SystemExit as finished:  # how NeurST ends, after a success too
        if finished.code:
            raise
    except tf.errors.ResourceExhaustedError:
        marks.clear()
    cards = [tf.config.experimental.get_device_details(card) for card in tf.config.get_visible_devices("GPU")]
    device = f"{len(cards)} x {cards[0].get('device_name', 'GPU')}" if cards else "CPU"
    return {"marks": marks, "device": device, "tensorflow": tf.__version__}


if __name__ == "__main__":
    job = Path(sys.argv[1])
    try:
        job.write_text(json.dumps(measure(**json.loads(job.read_text()))))
    except UserError as error:
        sys.exit(str(error))
