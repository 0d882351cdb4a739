"""The fairseq plug-in. `--user-dir lsaccel` calls `activate`."""

import functools


@functools.cache
def activate() -> None:
    """Registers the `ls_` names with fairseq, and makes it use the fused parts under stock's names too."""
    from lsaccel.fairseq_ext import optimizer, parts, replacing, trainer, twins

    parts.install()
    twins.register()
    optimizer.install()
    trainer.install()
    replacing.install()  # last, so that the trainer's other additions see the converted model
