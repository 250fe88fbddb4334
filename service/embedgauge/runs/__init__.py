"""Runs: every evaluation remembered, and long jobs seen to their end."""
