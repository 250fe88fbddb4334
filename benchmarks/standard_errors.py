"""Each standard error against the real spread of its score over freshly drawn batches."""

import sys

import numpy as np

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


def main() -> int:
    table = Table("Real spread / standard error, 300 batches each")
    for population in POPULATIONS:
        classes, _, rows, partitions = population
        for name, figure in spread_over_error(*population, trials=300).items():
            table.add(f"{rows} × {partitions}, {classes} classes: {name}", figure)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
