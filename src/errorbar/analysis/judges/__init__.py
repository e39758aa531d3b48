"""Measure a judge's self-consistency and its agreement with human labels."""
