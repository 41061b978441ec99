from trialfleet.testing import ForecasterSuite


class TestNearest(ForecasterSuite):
    kind = "nearest"
    settings = {"neighbours": 2}
