"""The team server: `storage` persists accounts, runs, baselines and the cache, and `web` handles requests."""
