"""Score raw translations with sacreBLEU."""

import re
from collections.abc import Sequence

from sacrebleu.metrics import BLEU

from lsaccel.errors import UserError


class Scorer:
    """Made before translating, so that a missing tokenizer is reported before the long work."""

    def __init__(self, target_lang: str, tokenize: str | None = None) -> None:
        try:
            # The language picks sacreBLEU's tokenizer for Chinese, Japanese and Korean.
            self._bleu = BLEU(tokenize=tokenize, trg_lang=re.split("[-_]", target_lang)[0].lower())
        except (RuntimeError, ImportError) as error:
            raise UserError(f"sacreBLEU: {' '.join(str(error).split())} (or pass --tokenize char)") from None

    def report(self, translations: Sequence[str], references: Sequence[str]) -> str:
        """Two lines: the signature, then the score."""
        score = self._bleu.corpus_score(translations, [references])
        return f"sacreBLEU signature: {self._bleu.get_signature()}\n{score}"
