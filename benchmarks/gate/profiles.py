"""Per-case pass probabilities of real models.

`DESIGN` is binned from Sida Wang's eval-arena tables ("Measuring all the noises of LLM Evals", arXiv
2512.21326), with about 1,000 samples per case. The gate's cost/power tradeoff was tuned on these profiles.

`HELD_OUT` is counted from the output-prediction results of CRUXEval (Gu et al., MIT licence), for every other
one of 11 systems. These profiles were not used for tuning.
"""

import numpy as np
from scipy.special import betaincinv

# fmt: off
# (probability, cases)
DESIGN = {
    "HumanEval+ Qwen3 14B": [
        (0.0, 14), (0.001, 3), (0.006, 1), (0.007, 1), (0.02, 3), (0.04, 1), (0.06, 3), (0.08, 1), (0.1, 1),
        (0.12, 1), (0.2, 1), (0.22, 1), (0.24, 1), (0.48, 1), (0.5, 1), (0.56, 1), (0.6, 1), (0.64, 2),
        (0.68, 1), (0.7, 1), (0.72, 1), (0.76, 2), (0.82, 1), (0.86, 2), (0.88, 1), (0.9, 2), (0.92, 7),
        (0.94, 2), (0.96, 7), (0.98, 11), (0.991, 1), (0.994, 3), (0.995, 2), (0.996, 4), (0.997, 3),
        (0.998, 8), (0.999, 14), (1.0, 53),
    ],
    "HumanEval+ Llama 3.1 8B": [
        (0.0, 17), (0.001, 1), (0.003, 2), (0.004, 1), (0.008, 1), (0.02, 8), (0.04, 5), (0.06, 2),
        (0.08, 2), (0.1, 4), (0.12, 2), (0.18, 3), (0.2, 4), (0.22, 1), (0.24, 2), (0.26, 1), (0.3, 3),
        (0.32, 2), (0.34, 1), (0.36, 2), (0.38, 1), (0.4, 1), (0.42, 1), (0.44, 1), (0.48, 2), (0.52, 3),
        (0.54, 2), (0.56, 1), (0.58, 2), (0.6, 2), (0.62, 1), (0.64, 2), (0.68, 1), (0.7, 3), (0.72, 3),
        (0.74, 5), (0.76, 3), (0.8, 2), (0.82, 2), (0.84, 1), (0.86, 4), (0.9, 4), (0.92, 8), (0.94, 5),
        (0.96, 5), (0.98, 12), (0.993, 2), (0.995, 3), (0.996, 1), (0.998, 5), (0.999, 1), (1.0, 11),
    ],
    "HumanEval+ Gemma 3 12B": [
        (0.0, 24), (0.002, 2), (0.003, 1), (0.004, 2), (0.005, 1), (0.007, 1), (0.008, 1), (0.009, 1),
        (0.02, 2), (0.04, 2), (0.06, 1), (0.1, 2), (0.22, 1), (0.42, 2), (0.5, 2), (0.52, 1), (0.64, 1),
        (0.74, 1), (0.82, 1), (0.88, 1), (0.9, 2), (0.92, 1), (0.94, 1), (0.96, 3), (0.98, 4), (0.994, 1),
        (0.995, 1), (0.996, 1), (0.997, 2), (0.998, 4), (0.999, 2), (1.0, 92),
    ],
    "MATH-500 Qwen3 32B": [
        (0.0, 11), (0.001, 1), (0.004, 2), (0.006, 1), (0.009, 1), (0.02, 5), (0.04, 7), (0.06, 2),
        (0.08, 2), (0.12, 2), (0.14, 3), (0.16, 1), (0.18, 2), (0.2, 1), (0.22, 3), (0.24, 2), (0.26, 2),
        (0.28, 2), (0.3, 4), (0.32, 1), (0.34, 4), (0.36, 1), (0.38, 1), (0.4, 1), (0.42, 2), (0.44, 3),
        (0.46, 3), (0.48, 3), (0.5, 4), (0.52, 2), (0.54, 2), (0.56, 8), (0.58, 5), (0.6, 1), (0.62, 3),
        (0.64, 1), (0.66, 4), (0.68, 4), (0.7, 3), (0.72, 2), (0.74, 6), (0.76, 6), (0.78, 1), (0.8, 5),
        (0.82, 7), (0.84, 6), (0.86, 6), (0.88, 6), (0.9, 10), (0.92, 15), (0.94, 21), (0.96, 21),
        (0.98, 30), (0.991, 6), (0.993, 11), (0.994, 13), (0.996, 11), (0.997, 11), (0.999, 26), (1.0, 170),
    ],
    "AIME 2024 R1 Qwen 32B": [
        (0.0, 6), (0.007, 1), (0.02, 1), (0.04, 1), (0.06, 2), (0.08, 2), (0.14, 2), (0.24, 1), (0.3, 1),
        (0.36, 1), (0.42, 1), (0.5, 1), (0.62, 1), (0.64, 1), (0.8, 1), (0.84, 1), (0.92, 3), (0.94, 1),
        (0.96, 2),
    ],
}
# fmt: on

# The cases that passed 0, 1, ... 10 of 10 trials.
HELD_OUT = {
    "CRUXEval gpt-4-0613@T0.2": [231, 7, 4, 2, 4, 5, 2, 6, 1, 8, 530],
    "CRUXEval gpt-4-0613+cot@T0.2": [108, 14, 22, 18, 14, 11, 17, 13, 20, 37, 526],
    "CRUXEval deepseek-base-33b@T0.2": [362, 13, 17, 5, 9, 8, 9, 10, 16, 12, 339],
    "CRUXEval deepseek-instruct-33b@T0.8": [271, 45, 43, 23, 25, 22, 22, 27, 27, 25, 270],
    "CRUXEval codellama-34b@T0.8": [307, 64, 47, 35, 29, 23, 32, 29, 24, 35, 175],
    "CRUXEval codellama-13b@T0.2": [415, 28, 15, 10, 8, 14, 12, 11, 10, 10, 267],
}


def get_design_profiles() -> dict[str, np.ndarray]:
    return {name: np.repeat(*zip(*pairs, strict=True)) for name, pairs in DESIGN.items()}


def get_held_out_profiles() -> dict[str, np.ndarray]:
    return {name: fit_pass_rates(np.array(counts)) for name, counts in HELD_OUT.items()}


def fit_pass_rates(counts: np.ndarray) -> np.ndarray:
    """Return evenly spaced quantiles of the Beta distribution fitted to `counts` by moments.

    Estimating 10/10 passes as probability 1 would underestimate variance.
    """
    cases, trials = counts.sum(), len(counts) - 1
    rates = np.arange(trials + 1) / trials
    mean = counts @ rates / cases
    within = counts @ (rates * (1 - rates)) / cases * trials / (trials - 1)
    concentration = within / (mean * (1 - mean) - within)
    return betaincinv(mean * concentration, (1 - mean) * concentration, (np.arange(cases) + 0.5) / cases)


def compute_drift_size(rates: np.ndarray) -> float:
    """Return the minimum detectable drop of 5 against 10 repeats (one-sided α of 5%, 80% power)."""
    return 2.49 * float(np.sqrt(0.3 * np.mean(rates * (1 - rates)) / len(rates)))
