"""Each standard error against the real spread of its score over freshly drawn batches.

Arguments are npz files of `embeddings` and `labels`, to try beside scikit-learn's digits.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import embedgauge
from benchmarks.timing import Table

# Classes, how far apart they lie, rows and partitions.
POPULATIONS = ((2, 0.4, 256, 1), (10, 0.6, 128, 1), (10, 0.4, 1024, 1), (50, 0.7, 256, 2))


def spread_over_error(classes, separation, rows, partitions, trials) -> dict[str, float]:
    """1 where the standard error is right; above 1 where it is too small."""
    random = np.random.default_rng(0)
    centres = separation * random.standard_normal((classes, 1, 32))

    def draw():
        labels = random.integers(0, classes, rows)
        own = centres[labels] + 0.8 * random.standard_normal((rows, 1, 32))
        features = (own + 0.6 * random.standard_normal((rows, partitions, 32))) / 6
        return embedgauge.score(features, labels, scores="all").scores

    results = [draw() for _ in range(trials)]
    return {
        name: np.std([found[name].value for found in results], ddof=1)
        / np.sqrt(np.mean([found[name].standard_error ** 2 for found in results]))
        for name, first in results[0].items()
        if first.standard_error is not None
    }


def coverage(vectors, labels, rows: int, copies: int = 1, trials: int = 200) -> dict[str, float]:
    """How often a batch's score lies within 1.96 standard errors of all such batches' mean."""
    random = np.random.default_rng(0)
    batches = (random.choice(len(labels), rows, False).repeat(copies) for _ in range(trials))
    results = [embedgauge.score(vectors[chosen], labels[chosen]).scores for chosen in batches]
    # Batches from a finite set vary less than fresh ones.
    reach, covered = 1.96 * np.sqrt(1 - rows / len(labels)), {}
    for name in results[0]:
        values, errors = np.array([(r[name].value, r[name].standard_error) for r in results]).T
        covered[name] = np.mean(np.abs(values - values.mean()) <= reach * errors)
    return covered


def main() -> int:
    table = Table("Real spread / standard error, 300 batches each")
    for population in POPULATIONS:
        classes, _, rows, partitions = population
        for name, figure in spread_over_error(*population, trials=300).items():
            table.add(f"{rows} × {partitions}, {classes} classes: {name}", figure)
    pixels, digits = load_digits(return_X_y=True)
    sets = {"digits": (pixels / 16, digits)}
    sets |= {Path(f).stem: (np.load(f)["embeddings"], np.load(f)["labels"]) for f in sys.argv[1:]}
    table = Table("Share of 200 batches that 1.96 standard errors cover")
    for title, population in sets.items():
        for rows, copies in ((256, 1), (768, 1), (128, 5)):
            for name, figure in coverage(*population, rows, copies).items():
                table.add(f"{title}, {rows} × {copies}: {name}", figure)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
