"""Holding every score to its tolerance: float32 first, then float64 for what that left in doubt."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch

from embedgauge.engine.order import Integers
from embedgauge.engine.reductions import Fold
from embedgauge.engine.space import Space, product_error
from embedgauge.engine.sweep import Progress, sweep
from embedgauge.engine.terms import Definition, Facts, Terms

# So few anchors do not average their errors out, and float64 costs them next to nothing.
SMALL_BATCH = 512
_AUDITED = 128
# Float64 is called insufficient from terms 1e9 times the result, a little before it really is.
_CAUTIOUS_FLOAT64_ERROR = 1e-14


def first_dtype(space: Space) -> torch.dtype:
    quick = space.layout.size > SMALL_BATCH and space.suits_float32
    return torch.float32 if quick else torch.float64


def settle(
    facts: Facts, definitions: Mapping[str, Definition], progress: Progress | None
) -> tuple[dict[str, Terms], list[str]]:
    """Each score's terms, and the scores that even float64 leaves in doubt."""
    space = facts.space
    terms = {name: definition.terms(facts) for name, definition in definitions.items()}
    in_float64 = list(terms)
    if first_dtype(space) == torch.float32:
        suspects = {name: _suspects(found) for name, found in terms.items()}
        in_float64 = [
            name
            for name, definition in definitions.items()
            if len(suspects[name])
            and not (
                definition.smooth
                and len(suspects[name]) > 2 * _AUDITED
                and _passes_audit(facts, definition, terms[name])
            )
        ]
        if in_float64:
            anchors = np.unique(np.concatenate([suspects[name] for name in in_float64]))
            folds = {fold: None for name in in_float64 for fold in definitions[name].folds}
            facts = redo(facts, folds, anchors, progress)
            terms |= {name: definitions[name].terms(facts) for name in in_float64}
    return terms, [name for name in in_float64 if _ill_conditioned(facts, terms[name])]


def _suspects(terms: Terms) -> Integers:
    """The fewest anchors without whose doubts the score is within half its tolerance."""
    if terms.doubt <= terms.tolerance:
        return np.empty(0, np.int64)
    doubts = terms.doubts * terms.shares
    ascending = np.argsort(doubts)
    return ascending[doubts[ascending].cumsum() > terms.tolerance / 2]


def _passes_audit(facts: Facts, definition: Definition, terms: Terms) -> bool:
    """Measures the real error, mostly far below its bound, on anchors drawn by their bounds."""
    cumulative = (terms.doubts * terms.shares).cumsum()
    drawn = cumulative.searchsorted((np.arange(_AUDITED) + 0.5) / _AUDITED * cumulative[-1])
    exact = definition.terms(redo(facts, definition.folds, np.unique(drawn), None))
    used = (terms.values[drawn] - exact.values[drawn]) / terms.doubts[drawn]
    # The last term allows for anchors too rare to have been drawn.
    at_most = abs(used.mean()) + 4 * used.std() / math.sqrt(_AUDITED) + 3 / _AUDITED
    return bool(at_most * terms.doubt <= terms.tolerance)


def redo(
    facts: Facts, folds: Collection[Fold], anchors: Integers, progress: Progress | None
) -> Facts:
    space = facts.space
    # From half of the rows, the triangle is the shorter way.
    if 2 * len(anchors) > space.layout.size:
        readings = sweep(space, folds, torch.float64, progress=progress)
        return facts.redone(np.arange(space.layout.size), readings)
    return facts.redone(
        anchors, sweep(space, folds, torch.float64, anchors=anchors, progress=progress)
    )


def _ill_conditioned(facts: Facts, terms: Terms) -> bool:
    error = product_error(torch.float64, facts.space.dimensions)
    doubt = (terms.doubts * terms.shares)[facts.error == error].sum()
    return bool(doubt * max(1, _CAUTIOUS_FLOAT64_ERROR / error) > terms.tolerance)
