"""Pairwise arithmetic, exact and in bounded memory. Needs only torch and numpy."""
