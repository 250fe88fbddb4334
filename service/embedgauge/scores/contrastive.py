"""The VPCL losses, and the other scores that are a softmax over similarities."""

import math
from dataclasses import replace

import numpy as np

from embedgauge.engine.order import Floats, Integers, SweepOrder
from embedgauge.engine.reductions import (
    NEGATIVES,
    OTHERS,
    POSITIVES,
    SIBLINGS,
    Among,
    Extremes,
    LogSumExp,
    Sum,
)
from embedgauge.engine.space import Logits
from embedgauge.engine.terms import WEIGHTED_BY_CLASS_SIZE, Definition, Facts, Terms
from embedgauge.scores.measurement import Estimate
from embedgauge.scores.table import Params

_NATS_PER_BIT = math.log(2)
_GAIN_PARAMS = Params(similarity="cosine", temperature=0.07, base_temperature=0.07)


def supervised(layout: SweepOrder, params: Params) -> Definition:
    return _vpcl(params, POSITIVES, layout.class_size - 1)


def self_supervised(layout: SweepOrder, params: Params) -> Definition:
    siblings = np.full(layout.size, layout.partitions - 1)
    # A row brings its own positives, so rows are as good as independent.
    return replace(_vpcl(params, SIBLINGS, siblings), dependence=1)


def gain(layout: SweepOrder, params: Params) -> Definition:
    def finish(loss: Estimate) -> Estimate:
        assert loss.value is not None
        assert loss.terms is not None
        chance = math.log(layout.size - 1)
        return replace(loss, value=chance - loss.value, terms=chance - loss.terms)

    return replace(supervised(layout, _GAIN_PARAMS), finish=finish)


def paper(layout: SweepOrder, params: Params) -> Definition:
    logits = Logits(params.similarity, params.temperature)
    negatives, positives = LogSumExp(logits, NEGATIVES), Sum(logits, POSITIVES)

    def terms(facts: Facts) -> Terms:
        same_label = facts.readings[positives] + facts.space.gallery.with_itself(logits)
        bits = facts.readings[negatives] - same_label / layout.class_size
        return _scaled(facts, params, bits, layout.class_size)

    def finish(mean: Estimate) -> Estimate:
        assert mean.value is not None
        return replace(mean, sum=mean.value * int(layout.class_size.sum()))

    return Definition((negatives, positives), terms, finish, dependence=WEIGHTED_BY_CLASS_SIZE)


def uniformity(layout: SweepOrder, params: Params) -> Definition:
    # Between unit vectors exp(-2d) is exp(4 cos - 4).
    others = LogSumExp(Logits("cosine", 0.25), OTHERS)

    def terms(facts: Facts) -> Terms:
        zero = facts.space.gallery.lengths == 0
        zeros, units = np.count_nonzero(zero), np.count_nonzero(~zero)
        # A zero vector stays zero: 1 away from a unit vector, where its cosine of 0 implies 2.
        from_unit = (np.exp2(facts.readings[others]) - zeros) * math.exp(-4) + zeros * math.exp(-2)
        means = np.where(zero, units * math.exp(-2) + zeros - 1, from_unit) / (layout.size - 1)
        doubts = means * facts.error * facts.space.gallery.magnitudes(others.quantity)
        return Terms(means, doubts, np.ones(layout.size, bool))

    def finish(mean: Estimate) -> Estimate:
        assert mean.value is not None
        return Estimate(min(0.0, math.log(mean.value)), mean.anchors)

    return Definition((others,), terms, finish)


def _vpcl(params: Params, among: Among, counts: Integers) -> Definition:
    logits = Logits(params.similarity, params.temperature)
    others, positives, peak = (
        LogSumExp(logits, OTHERS),
        Sum(logits, among),
        Extremes(logits, OTHERS),
    )
    # The sum that eps joins is at least 1, so a tiny eps is not worth finding the peak for.
    eps_matters = params.eps * params.temperature / params.base_temperature > 1e-9

    def terms(facts: Facts) -> Terms:
        bits = facts.readings[others]
        if eps_matters:
            largest = facts.readings[peak][:, 0].astype(np.float64)
            bits = np.logaddexp2(bits, largest + math.log2(params.eps))
        # Rounding must not push a loss below its least possible value.
        bits = np.maximum(bits - facts.readings[positives] / np.maximum(counts, 1), 0)
        return _scaled(facts, params, bits, np.sign(counts))

    return Definition((others, positives, peak) if eps_matters else (others, positives), terms)


def _scaled(facts: Facts, params: Params, bits: Floats, weights: Integers) -> Terms:
    scale = _NATS_PER_BIT * params.temperature / params.base_temperature
    magnitudes = facts.space.gallery.magnitudes(Logits(params.similarity, params.temperature))
    # Summing the powers rounds too, however small the logits are.
    return Terms(scale * bits, scale * facts.error * (magnitudes + 1), weights)
