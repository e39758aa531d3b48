"""Sends a support ticket to a team. It samples its answer, as a model does, so unclear tickets vary."""

import math
import random

CUES = {
    "billing": ["charge", "invoice", "card", "price", "pay", "receipt"],
    "shipping": ["parcel", "deliver", "track", "courier", "address", "late"],
    "account": ["password", "login", "email", "profile", "locked", "username"],
    "returns": ["return", "refund", "exchange", "damaged", "size", "wrong"],
    "security": ["hacked", "phishing"],
}


def route(request):
    """It can choose only among the teams that the prompt's first line offers."""
    instructions, _, ticket = request.prompt.lower().partition("\n")
    teams = [team for team in CUES if team in instructions]
    weights = [math.exp(6 * sum(cue in ticket for cue in CUES[team])) for team in teams]
    return random.Random(request.seed).choices(teams, weights)[0]
