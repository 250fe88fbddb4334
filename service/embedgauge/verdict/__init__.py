"""Baselines, and the detectors that judge a batch against one."""
