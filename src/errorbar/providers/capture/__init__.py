"""Capture the model calls that the system under test makes through its own HTTP clients."""
