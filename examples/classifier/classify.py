"""A stand-in for a sentiment model, as a command: a request on stdin, and a label on stdout."""

import json
import random
import sys

GOOD = {"love", "great", "perfect", "fast", "happy", "good"}
BAD = {"broke", "late", "awful", "never", "rude", "poor"}

request = json.load(sys.stdin)
words = set(request["prompt"].lower().replace(",", "").replace(".", "").split())
feeling = random.Random(request["seed"]).gauss(len(words & GOOD) - len(words & BAD), 0.35)
print("positive" if feeling > 0.5 else "negative" if feeling < -0.5 else "neutral")
