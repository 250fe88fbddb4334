"""What is remembered of each series, and its Prometheus metrics."""
