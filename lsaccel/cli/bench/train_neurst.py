"""`lsaccel bench train --framework neurst`, which runs NeurST's own command and needs no PyTorch."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.harness.running import describe_run
from lsaccel.bench.report import results as files
from lsaccel.bench.training import workload
from lsaccel.bench.training.with_neurst import measure_neurst
from lsaccel.cli.bench.common import refuse_flags
from lsaccel.cli.bench.corpus import check_corpus_arguments
from lsaccel.errors import UserError
from lsaccel.text.progress import remark

_NOT_APPLICABLE = (
    *("systems", "tasks", "recipes", "update_freq", "distributed_world_size", "repeat"),
    *("seconds", "repeats", "batches", "compile", "no_cudnn_attention"),
)
_MODELS = {"6e6d": "transformer_big", "base": "transformer_base", "small": "transformer_64_1e_1d_4h"}


def measure(args: argparse.Namespace, command: str, output: Path) -> files.Results:
    refuse_flags(args, _NOT_APPLICABLE)
    for name in ("models", "precision", "vocab_size"):
        if len(getattr(args, name) or ()) > 1:
            raise UserError(f"--framework neurst takes one value of --{name.replace('_', '-')} at a time")
    (model,), (precision,) = args.models or ["6e6d"], args.precision or ["fp16"]
    if model not in _MODELS:
        raise UserError(f"--framework neurst has the models {', '.join(_MODELS)}, but not {model}")
    if args.data is None:
        raise UserError("--framework neurst needs --data, a folder with raw train.LANG files")
    check_corpus_arguments(args)
    rows = measure_neurst(
        args.data,
        (args.source_lang or "en", args.target_lang or "de"),
        args.max_tokens or workload.GRID_TOKENS,
        _MODELS[model],
        workload.DTYPES[precision],
        (args.vocab_size or [workload.VOCABULARY])[0],
        report=remark,
    )
    device, versions = rows[0]["device"], {"tensorflow": rows[0]["tensorflow"]}
    results = files.new_results(
        describe_run(command, {"device": device, "gpus": int(device != "CPU"), "versions": versions})
    )
    results["neurst"] = [row | {"model": model, "precision": precision, "run": 0} for row in rows]
    files.save(results, output)
    return results
