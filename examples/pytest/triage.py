"""Stands in for a model: it is usually right, and does not answer the same way every time."""

import random

QUEUES = {
    "billing": ("charge", "refund", "invoice"),
    "shipping": ("parcel", "deliver", "tracking"),
    "account": ("password", "log in", "email"),
}


def route(ticket: str, seed: int | None = None) -> str:
    chance = random.Random(seed)
    fitting = [queue for queue, words in QUEUES.items() if any(word in ticket.lower() for word in words)]
    return chance.choice(fitting if fitting and chance.random() < 0.9 else list(QUEUES))
