"""Run the programs that a suite names, for both providers and checks."""
