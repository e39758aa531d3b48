from math import floor


def answer(request):
    return "no" if "Sometimes" in request.prompt and request.trial % 2 else "yes"


def partly(answer):
    return floor(len(answer.text) * 2.5) / 10
