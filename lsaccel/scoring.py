"""Score raw translations with sacreBLEU."""

from collections.abc import Sequence

from sacrebleu.metrics import BLEU, CHRF

from lsaccel.errors import UserError
from lsaccel.languages import language_code

# sacreBLEU knows Chinese only as zh. These are written in the same characters, without spaces.
_WRITTEN_AS_CHINESE = {"yue", "lzh", "wuu", "hak", "nan", "gan"}
# Thai, Lao, Khmer, Burmese, Tibetan and Dzongkha have no spaces either, and sacreBLEU has no tokenizer for them.
_SCORED_BY_CHARACTER = {"th", "lo", "km", "my", "bo", "dz"}


def bleu_metric(
    target_lang: str, tokenize: str | None = None, references: Sequence[str] | None = None, remedy: str = ""
) -> BLEU:
    """BLEU with the language's tokenizer. `remedy` says how to choose another, should that one be missing."""
    if tokenize not in (None, *BLEU.TOKENIZERS):
        raise UserError(f"sacreBLEU has no tokenizer {tokenize!r}. Choose from {', '.join(BLEU.TOKENIZERS)}")
    language = language_code(target_lang)
    try:
        return BLEU(
            tokenize=tokenize or ("char" if language in _SCORED_BY_CHARACTER else None),
            trg_lang="zh" if language in _WRITTEN_AS_CHINESE else language,  # this picks one for zh, ja and ko
            references=references and [references],
        )
    except (RuntimeError, ImportError) as error:
        raise UserError(f"sacreBLEU: {' '.join(str(error).split())} (or {remedy})") from None
    except OSError as error:
        raise UserError(f"sacreBLEU could not download or read its {tokenize} tokenizer: {error}") from None


class Scorer:
    """Made before translating, so that a missing tokenizer is reported before the long work."""

    def __init__(self, target_lang: str, tokenize: str | None = None) -> None:
        self._bleu = bleu_metric(target_lang, tokenize, remedy="pass --tokenize char")

    def report(self, translations: Sequence[str], references: Sequence[str]) -> str:
        """chrF with its signature, then BLEU's signature and, on the last line, BLEU."""
        chrf = CHRF()
        characters, words = (metric.corpus_score(translations, [references]) for metric in (chrf, self._bleu))
        return f"{characters} ({chrf.get_signature()})\nsacreBLEU signature: {self._bleu.get_signature()}\n{words}"
