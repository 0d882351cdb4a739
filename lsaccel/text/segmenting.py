"""Cut a line that is too long for the model into parts that fit."""

_WORD_START = "▁"
_SENTENCE_ENDS = tuple(".!?。！？।؟")


def split_to_fit(pieces: list[str], limit: int) -> list[list[str]]:
    """Parts of at most `limit` pieces, cut after a sentence where possible, and otherwise between words."""
    parts = []
    start = 0
    while len(pieces) - start > limit:
        cuts = range(start + 1, start + limit + 1)
        end = max(cuts, key=lambda cut: (_cut_quality(pieces[cut - 1], pieces[cut]), cut))
        parts.append(pieces[start:end])
        start = end
    return [*parts, pieces[start:]] if pieces else []


def _cut_quality(before: str, after: str) -> int:
    between_words = after.startswith(_WORD_START)
    return 2 * between_words + before.endswith(_SENTENCE_ENDS)
