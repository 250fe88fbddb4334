"""The HTTP front: admission, routes, settings and probes."""
