"""Scheduled runs of a labelled set through a model or a live endpoint."""
