"""The scores: their formulas, and the one table of them."""
