"""The fairseq plug-in. `--user-dir lsaccel` calls `activate`."""

import functools


@functools.cache
def activate() -> None:
    """Registers the `ls_` names with fairseq, and makes it use the fused parts under stock's names too."""
    import fairseq

    try:
        from lsaccel.fairseq_ext import patches, registry

        registry.register()
        patches.apply()
    except (ImportError, AttributeError) as error:
        if fairseq.__version__.startswith("0.12.") and "fairseq" not in str(error):
            raise
        # Fairseq's commands would show any other exception as a traceback.
        raise SystemExit(
            f"lsaccel needs the modules of fairseq 0.12, and this fairseq {fairseq.__version__} differs: {error}. "
            "Run without --user-dir lsaccel, or move your changes onto fairseq 0.12.2 or later."
        ) from None
