"""Whether two sets of samples come from one distribution."""

from collections import Counter

import torch


def p_value(first, second):
    """Of Pearson's test, for two equally long lists. Rare outcomes count as one."""
    ours, theirs = Counter(first), Counter(second)
    pairs = [(ours[key], theirs[key]) for key in ours | theirs]
    common, rare = [each for each in pairs if sum(each) >= 10], [each for each in pairs if sum(each) < 10]
    bins = [*common, *[tuple(map(sum, zip(*rare, strict=True)))] * bool(rare)]
    assert len(bins) > 4
    statistic = sum((a - b) ** 2 / (a + b) for a, b in bins)
    return float(torch.special.gammaincc(*torch.tensor([len(bins) - 1, statistic], dtype=torch.float64) / 2))
