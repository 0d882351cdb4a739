"""The fairseq plug-in. `--user-dir lsaccel` calls `activate`."""

import functools


@functools.cache
def activate() -> None:
    """Registers the `ls_` names with fairseq, and makes it use the fused parts under stock's names too."""
    from lsaccel.fairseq_ext import patches, registry, releases

    releases.check_version()
    registry.register()
    patches.apply()
