"""Null studies: the condition permuted between patients, or within those who are seen under several."""

from dataclasses import replace
from math import factorial, prod

import numpy as np

from spide_scverse._arrays import Array, group_codes, members, per_group, permute_within
from spide_scverse._model import Contrast, Study


def relabelled_contrasts(rng: np.random.Generator, study: Study, stratum: Array, n: int) -> list[list[Contrast]]:
    """The contrasts under `n` distinct other labellings, or under all where there are fewer. `stratum` is per unit."""
    label = np.unique(study.contrasts[0].design, axis=0, return_inverse=True)[1].ravel()
    patient = group_codes(study.patient)
    if (per_group(patient, label)[patient] == label).all():
        item, group = patient, per_group(patient, stratum)
    else:
        item, group = np.arange(len(label)), patient
    unit_of_item = per_group(item, np.arange(len(label)))
    labels = label[unit_of_item]

    counts = [np.bincount(labels[rows], minlength=2) for rows in members(group)]
    # Swapping two arms only turns the signs round, so it is no new labelling.
    mirrored = bool(labels.max() == 1) and all(count[0] == count[1] for count in counts)
    n_labellings = prod(factorial(count.sum()) // prod(map(factorial, count)) for count in counts) // (1 + mirrored)

    def identity(of: Array) -> bytes:
        return (of != of[0] if mirrored else of).tobytes()

    donors = {identity(labels): unit_of_item[item]}
    while len(donors) < min(n + 1, n_labellings):
        order = permute_within(rng, group)
        donors.setdefault(identity(labels[order]), unit_of_item[order][item])

    def relabelled(c: Contrast, donor: Array) -> Contrast:
        return replace(c, design=c.design[donor], reference=c.reference[donor], other=c.other[donor])

    return [[relabelled(contrast, donor) for contrast in study.contrasts] for donor in list(donors.values())[1:]]
