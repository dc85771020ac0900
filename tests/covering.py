"""Thins out a large product of parameters to the cases that do not repeat the others.

Every two values that can meet still do. So does each whole combination of all the parameters but
the longest, which is usually the list of subjects. `--every-case` runs the whole product.
"""

import collections
import itertools
import random
import re

SMALL = 16  # A test with no more cases than this keeps them all.


def _axes(item):
    """The names in each of a test's parameters. The columns of one table count as one."""
    tables = [mark.args[0] for mark in item.iter_markers("parametrize")]
    tables = [re.findall(r"\w+", names) if isinstance(names, str) else names for names in tables]
    return tables + [[x] for x in item.callspec.params if all(x not in names for names in tables)]


def _numbered(items):
    """Each case as a tuple with a number for each of its values, the longest parameter first."""
    columns = []
    for names in _axes(items[0]):
        numbers = {}
        values = [tuple(id(item.callspec.params[name]) for name in names) for item in items]
        columns.append([numbers.setdefault(value, len(numbers)) for value in values])
    return list(zip(*sorted(columns, key=max, reverse=True), strict=True))


def covering(cases, seed):
    """The indices of the cases to keep. Each case is a tuple, with the longest parameter first."""
    covers = [{*itertools.combinations(enumerate(case), 2), case[0], case[1:]} for case in cases]
    order = random.Random(seed).sample(range(len(cases)), len(cases))
    kept, covered = set(), set()
    for least in range(len(covers[0]), 0, -1):
        for index in order:
            if len(covers[index] - covered) >= least:
                kept.add(index)
                covered |= covers[index]
    return kept


def without_repeats(items):
    by_test = collections.defaultdict(list)
    for item in items:
        by_test[item.nodeid.split("[")[0]].append(item)
    repeats = set()
    for test, own in by_test.items():
        if len(own) > SMALL:
            kept = covering(_numbered(own), seed=test)
            repeats.update(item for index, item in enumerate(own) if index not in kept)
    return [item for item in items if item not in repeats]
