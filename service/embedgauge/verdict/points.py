"""Distances among a sample's vectors, in which a tie always puts the negative first."""

import torch

# Distances that differ by less than this share of the squared lengths are a tie.
_TIE = {torch.float32: 2.0**-20, torch.float64: 2.0**-48}
# float32 serves where nearly all neighbours are at least this share of the longest vector apart.
_FLOAT32_GAP = 0.1
_FLOAT32_LENGTHS = (1e-15, 1e15)
_GAP_PAIRS = 128


class Points:
    """Vectors that come class by class, so that neighbours in the array show the finest gaps."""

    def __init__(self, vectors: torch.Tensor) -> None:
        self.values = vectors if _suits_float32(vectors) else vectors.double()
        squares = self.values.square().sum(dim=1)
        # Scaled, so that float32 holds the distances of any vectors.
        self._scale = 1 / float(squares.max()) if squares.any() else 1.0
        self._squares = squares * self._scale

    def distances(
        self, these: torch.Tensor, those: torch.Tensor | slice, *, positive: bool | torch.Tensor
    ) -> torch.Tensor:
        """Squared, with positives a rounding error farther and negatives as much nearer.

        The index tensors may share a leading axis, for many small sets at once.
        """
        tie = _TIE[self.values.dtype]
        lengths = self._squares[these][..., None] + self._squares[those][..., None, :]
        squares = (self._rows(these) @ self._rows(those).mT).mul_(-2 * self._scale)
        if isinstance(positive, bool):
            return squares.add_(lengths, alpha=1 + tie if positive else 1 - tie).float()
        return squares.add_(lengths, alpha=1 - tie).add_(lengths * positive, alpha=2 * tie).float()

    def _rows(self, which: torch.Tensor | slice) -> torch.Tensor:
        if isinstance(which, slice):
            return self.values[which]
        return self.values.index_select(0, which.ravel()).view(*which.shape, -1)


def _suits_float32(vectors: torch.Tensor) -> bool:
    longest = float(vectors.norm(dim=1).max())
    step = -(-len(vectors) // _GAP_PAIRS)
    gaps = (vectors[1::step] - vectors[:-1:step]).norm(dim=1)
    in_range = _FLOAT32_LENGTHS[0] < longest < _FLOAT32_LENGTHS[1]
    return in_range and float(gaps.quantile(0.1)) > _FLOAT32_GAP * longest
