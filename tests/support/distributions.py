"""Whether two sets of samples come from one distribution."""

from collections import Counter


def distance(first, second):
    """Pearson's statistic over its degrees of freedom, for two equally long lists. Near 1 if they do."""
    ours, theirs = Counter(first), Counter(second)
    pairs = [(ours[key], theirs[key]) for key in ours | theirs]
    common, rare = [each for each in pairs if sum(each) >= 10], [each for each in pairs if sum(each) < 10]
    bins = [*common, *[tuple(map(sum, zip(*rare, strict=True)))] * bool(rare)]
    assert len(bins) > 5
    return sum((a - b) ** 2 / (a + b) for a, b in bins) / (len(bins) - 1)
