"""Dashboards, players and reports: views of a run."""
