"""Schedule trials, retry provider calls and serve responses from the cache."""

from errorbar.engine.cache_policy import CachePolicy
from errorbar.engine.monitor import RunMonitor
from errorbar.engine.pricing import CostCalculator
from errorbar.engine.schedule import execute_plan
from errorbar.engine.trials import TrialKey

__all__ = ["CachePolicy", "CostCalculator", "RunMonitor", "TrialKey", "execute_plan"]
