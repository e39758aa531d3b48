"""The parts of `base_system`: the merge base's checkout, its environment, and the process that runs it."""
