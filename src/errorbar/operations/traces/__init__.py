"""Grade production traces, and turn them into cases."""
