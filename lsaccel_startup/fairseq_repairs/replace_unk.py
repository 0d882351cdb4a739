"""``--replace-unk``, which crashes as published."""

from __future__ import annotations

import functools
from typing import Any

_BARE_FLAG = "@@ "  # what the parser stores when no file follows the flag


def repair() -> None:
    from fairseq import utils

    stock_load, stock_replace = utils.load_align_dict, utils.replace_unk

    @functools.wraps(stock_load)
    def load_align_dict(replace_unk: Any) -> Any:
        return {} if replace_unk == _BARE_FLAG else stock_load(replace_unk)

    @functools.wraps(stock_replace)
    def replace_unk(hypo_str: str, src_str: str, alignment: Any, *args: Any, **kwargs: Any) -> str:
        if len(alignment) and isinstance(alignment[0], tuple):  # the generator gives (source, target) pairs
            alignment = {target: source for source, target in alignment}
        return stock_replace(hypo_str, src_str, alignment, *args, **kwargs)

    utils.load_align_dict, utils.replace_unk = load_align_dict, replace_unk
