"""Generates the dashboards and the PrometheusRule: `make dashboards`."""
