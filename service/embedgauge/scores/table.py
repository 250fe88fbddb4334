"""The table of scores, which feeds validation, the sweep, OpenAPI, metrics and the terminal."""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal

MarginType = Literal["soft", "hard"]
Similarity = Literal["dot", "cosine"]
Direction = Literal["lower", "higher", "neither"]


@dataclass(frozen=True)
class Params:
    """The options that change a score's value."""

    normalize: bool = False
    k: int = 1
    margin: float = 0.0
    margin_type: MarginType = "soft"
    temperature: float = 10.0
    base_temperature: float = 10.0
    similarity: Similarity = "dot"
    eps: float = 1e-12


DEFAULT_PARAMS = Params()


class Needs(Flag):
    """What a batch must hold for a score to be defined."""

    NOTHING = 0
    TWO_VECTORS = auto()
    PARTITIONS = auto()
    LABELS = auto()
    TWO_CLASSES = auto()
    TWO_VECTORS_OF_A_CLASS = auto()
    TWO_ROWS_OF_A_CLASS = auto()


@dataclass(frozen=True)
class Score:
    name: str
    better: Direction
    params: tuple[str, ...]
    needs: Needs
    help: str

    def params_label(self, params: Params) -> str:
        """The non-default options that affect this score, so that unlike numbers stay apart."""
        changed = [
            f"{name}={str(value).lower().removesuffix('.0')}"
            for name in self.params
            if (value := getattr(params, name)) != getattr(DEFAULT_PARAMS, name)
        ]
        return ",".join(changed) or "default"


_GEOMETRY = ("normalize",)
_TRIPLET = ("normalize", "k", "margin", "margin_type")
_PAPER = ("normalize", "temperature", "base_temperature", "similarity")
_VPCL = (*_PAPER, "eps")

_NEGATIVES = Needs.LABELS | Needs.TWO_CLASSES
_POSITIVES = Needs.LABELS | Needs.TWO_VECTORS_OF_A_CLASS
_RANKING = _NEGATIVES | Needs.TWO_ROWS_OF_A_CLASS

# fmt: off
SCORES = {score.name: score for score in (
    Score("batch_hard_triplet_loss", "lower", _TRIPLET, _NEGATIVES,
          "Triplet loss of each anchor's farthest positives against its nearest negatives"),
    Score("negative_only_triplet_loss", "lower", _TRIPLET, _NEGATIVES,
          "Triplet loss of each anchor's nearest negatives alone"),
    Score("supervised_vpcl_loss", "lower", _VPCL, _POSITIVES,
          "Supervised vertical-partition contrastive loss, as rLLM and TransTab compute it"),
    Score("supervised_vpcl_paper_loss", "lower", _PAPER, _NEGATIVES,
          "Supervised VPCL as the TransTab paper prints it: only negatives in the denominator"),
    Score("self_supervised_vpcl_loss", "lower", _VPCL, Needs.PARTITIONS,
          "VPCL loss with each row as its own class"),
    Score("supervised_vpcl_gain", "higher", (), _POSITIVES,
          "How far the cosine VPCL loss at temperature 0.07 lies below a collapsed encoder's"),
    Score("precision_at_1", "higher", _GEOMETRY, _RANKING,
          "Share of anchors whose nearest neighbour has their label"),
    Score("recall_at_10", "higher", _GEOMETRY, _RANKING,
          "Share of anchors with a positive among their 10 nearest neighbours"),
    Score("r_precision", "higher", _GEOMETRY, _RANKING,
          "Share of positives among the R nearest neighbours of an anchor with R positives"),
    Score("map_at_r", "higher", _GEOMETRY, _RANKING,
          "Mean average precision over the R nearest neighbours of an anchor with R positives"),
    Score("mean_reciprocal_rank", "higher", _GEOMETRY, _RANKING,
          "Mean of one over the rank of each anchor's nearest positive"),
    Score("triplet_accuracy", "higher", _GEOMETRY, _RANKING,
          "Share of an anchor's (positive, negative) pairs in which the positive is nearer"),
    Score("silhouette", "higher", _GEOMETRY, _RANKING,
          "Euclidean silhouette of the classes, from -1 to 1"),
    Score("effective_rank", "higher", _GEOMETRY, Needs.NOTHING,
          "Number of dimensions in real use: exp of the entropy of the singular values"),
    Score("uniformity", "lower", (), Needs.TWO_VECTORS,
          "How evenly the directions cover the sphere; 0 when they are all the same"),
    Score("mean_norm", "neither", _GEOMETRY, Needs.NOTHING,
          "Mean vector length"),
)}
# fmt: on

LABELLED_PANEL = (
    "batch_hard_triplet_loss",
    "negative_only_triplet_loss",
    "supervised_vpcl_loss",
    "supervised_vpcl_gain",
    "precision_at_1",
)
UNLABELLED_PANEL = ("effective_rank", "uniformity", "mean_norm")


def default_panel(*, labelled: bool, partitions: int) -> tuple[str, ...]:
    if labelled:
        return LABELLED_PANEL
    return ("self_supervised_vpcl_loss", *UNLABELLED_PANEL) if partitions > 1 else UNLABELLED_PANEL
