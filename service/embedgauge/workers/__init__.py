"""Pools of processes that run jobs, on this machine or on Ray."""
