"""Tells you whether a deployed encoder got worse."""
