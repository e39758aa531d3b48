"""A stand-in for a support bot. Like a real model, it does not always give the same answer."""

import random

from errorbar import Request, Response

# A word in the question, the answer, and how often the bot remembers it.
KNOWLEDGE = [
    ("label", "We pay for the label.", 1.0),
    ("return", "You have 30 days.", 1.0),
    ("refund", "To your original card.", 1.0),
    ("exchange", "Yes, you get one free exchange.", 1.0),
    ("damaged", "Send a photo and we replace it.", 1.0),
    ("sale", "Yes, for store credit.", 0.6),
    ("delivery", "3 to 5 working days.", 1.0),
    ("shipping", "On orders over $50.", 1.0),
    ("tracking", "In your confirmation email.", 1.0),
    ("abroad", "Yes, to 40 countries.", 0.8),
    ("address", "Yes, within one hour.", 1.0),
    ("express", "Yes, it arrives the next day.", 1.0),
    ("password", "Ask for a reset link.", 1.0),
    ("delete", "From the privacy page.", 1.0),
    ("newsletter", "Use the unsubscribe link.", 1.0),
    ("invoice", "In your order history.", 1.0),
    ("gift", "It never expires.", 1.0),
    ("instalments", "Yes, in four payments.", 0.7),
    ("coupon", "No, one coupon for each order.", 0.9),
    ("currency", "US dollars.", 1.0),
]


def answer(request: Request) -> Response:
    luck = random.Random(request.seed)
    for word, response, recall in KNOWLEDGE:
        if word in request.prompt and luck.random() < recall:
            return Response(response, cost_usd=0)
    return Response("I am not sure. Please write to support.", cost_usd=0)
