"""A small retrieval pipeline. Its ranker is a little noisy, as an approximate index is."""

import random
import re

from errorbar import Passage, Response

DOCUMENTS = {
    "returns": "You can return an order within 30 days of delivery.",
    "refunds": "A refund goes back to the original card within 5 working days.",
    "delivery": "Standard delivery takes 3 to 5 working days.",
    "express": "Express delivery arrives the next day and costs 9 dollars.",
    "warranty": "Every kettle has a warranty of 2 years.",
    "gift-cards": "A gift card never expires.",
    "abroad": "We ship abroad to 40 countries.",
    "password": "A password reset link is valid for 1 hour.",
}


def tokenize_text(text):
    return {word[:5] for word in re.findall(r"\w{4,}", text.lower())}


def answer(request):
    rng, query_words = random.Random(request.seed), tokenize_text(request.prompt)
    ranked = sorted(
        DOCUMENTS, key=lambda name: rng.gauss(-len(query_words & tokenize_text(DOCUMENTS[name])), 0.4)
    )[:3]
    passages = tuple(Passage(name, DOCUMENTS[name]) for name in ranked)
    return Response(f"{passages[0].text} [{passages[0].id}]", retrieved=passages)
