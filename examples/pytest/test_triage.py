import pytest
from triage import route

TICKETS = [
    ("I was charged twice", "billing"),
    ("Where is my refund?", "billing"),
    ("Send me an invoice", "billing"),
    ("Stop the monthly charge", "billing"),
    ("The invoice has the wrong name", "billing"),
    ("Can I have a partial refund?", "billing"),
    ("My parcel is late", "shipping"),
    ("Do you deliver abroad?", "shipping"),
    ("Tracking is stuck", "shipping"),
    ("The parcel was wet", "shipping"),
    ("It was delivered next door", "shipping"),
    ("I lost the tracking number", "shipping"),
    ("Reset my password", "account"),
    ("I cannot log in", "account"),
    ("Change my email", "account"),
    ("My password was stolen", "account"),
    ("Log in with my phone?", "account"),
    ("Refund email never came", "billing"),
]


@pytest.mark.errorbar(repeat=10, tags=["routing"])
@pytest.mark.parametrize(("ticket", "queue"), TICKETS)
def test_routes_the_ticket(ticket, queue, errorbar_trial):
    errorbar_trial.output = route(ticket, errorbar_trial.seed)
    assert errorbar_trial.output == queue


def test_an_empty_ticket_still_has_a_queue():
    assert route("")
