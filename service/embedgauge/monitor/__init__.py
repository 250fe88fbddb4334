"""What outlives a request: stored state and Prometheus metrics."""
