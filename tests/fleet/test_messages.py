"""The messages' form in Redis, which coordinators and workers of different releases have to share."""

import json
from dataclasses import replace
from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from trialfleet_core.errors import FaultKind
from trialfleet_core.protocol.messages import AttemptMessage, Report, TaskError, TaskMessage
from trialfleet_core.protocol.usage import Usage

# Both were written by release 0.1.0.
RELEASED_MESSAGE = (
    '{"ledger":"l","run":"r","attempt":3,"job":"j","phase":"evaluate","arm":null,"lease_seconds":10.0,'
    '"items":[["k",{"seed":1},["d"],2,"e"]],"parents":["p"],"secrets":{"KEY":true}}'
)
RELEASED_REPORT = (
    b'{"attempt":3,"host":"h","started":1.5,"ended":2.5,"results":{"a":"{}"},"setbacks":[{"key":"k",'
    b'"kind":"passing","message":"m","retry_seconds":0,"blobs":{"calls":"d"}}],'
    b'"spent":{"usd":"0.00000001","evaluations":1},"models":{"m":["n"]},"blobs":null}'
)
TASK = TaskMessage("k", {"seed": 1}, ("d",), 2, "e")
MESSAGE = AttemptMessage("l", "r", 3, "j", "evaluate", None, 10.0, [TASK], ["p"], {"KEY": True})
ERROR = TaskError("k", FaultKind.TRANSIENT, "m", 0, {"calls": "d"})
SPENT = Usage(usd=Decimal("0.00000001"), evaluations=1)
REPORT = Report(3, "h", 1.5, 2.5, {"a": "{}"}, [ERROR], SPENT, {"m": ["n"]}, {"d": b"\0\xff"})


def test_messages_that_the_first_release_left_in_redis_are_read():
    assert AttemptMessage.decode(RELEASED_MESSAGE) == MESSAGE
    assert Report.decode({"report": RELEASED_REPORT, "d": b"\0\xff"}) == REPORT


def test_a_message_is_written_as_a_worker_of_the_first_release_expects_it():
    assert json.loads(MESSAGE.encode()).items() >= json.loads(RELEASED_MESSAGE).items()


def test_fields_of_a_later_release_are_ignored_at_every_level():
    message = json.loads(RELEASED_MESSAGE) | {"new": 1}
    message["items"] = [[*TASK, "new"]]
    assert AttemptMessage.decode(json.dumps(message)) == MESSAGE
    report = json.loads(RELEASED_REPORT)
    for part in (report, report["spent"], report["setbacks"][0]):
        part["new"] = 1
    assert Report.decode({"report": json.dumps(report).encode(), "d": b"\0\xff"}) == REPORT


TEXT = st.text(st.sampled_from('a"\\\0é😀\udc80'))
VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT


@given(st.dictionaries(TEXT, VALUES | st.lists(VALUES)), TEXT)
def test_any_arguments_and_any_text_arrive_unchanged(args, text):
    message = replace(MESSAGE, tasks=[TaskMessage("k", args, ())])
    assert repr(AttemptMessage.decode(message.encode())) == repr(message)
    report = replace(REPORT, task_errors=[replace(ERROR, message=text)], models={text: [text]})
    assert Report.decode(report.encode()) == report


def test_a_report_has_only_the_amounts_that_are_not_zero_as_in_the_first_release():
    assert json.loads(REPORT.encode()["report"])["spent"] == json.loads(RELEASED_REPORT)["spent"]
    estimated = replace(REPORT, spent=SPENT.as_estimate())
    assert Report.decode(estimated.encode()) == estimated
