"""What an agent's conversation records, and what a user may send to it.

An *event* is a JSON object whose "event" is one of the cases in `describe`, and whose "at" is its time.
"""

from trialfleet_core.digests import Json

AGENT = "agent"
"""The name of the live records that hold events."""
STEER, ANSWER = "steer", "answer"
"""What a user sends. Each is the kind of a request in the inbox, and then the name of a live record."""

MAX_MESSAGE_CHARACTERS = 8000
MAX_STEERING_MESSAGES = 100


def describe(event: Json) -> str:
    """The event in words, which may take several lines."""
    text = event.get("text", "")
    match event["event"]:
        case "started":
            return f"conversation {event['conversation']} {text}"
        case "prompt":
            return f"turn {event['turn']}: {text}"
        case "steered":
            return f"steering message {event['number']} delivered: {text}"
        case "message":
            return f"agent: {text}"
        case "thought":
            return f"agent thinks: {text}"
        case "call":
            return f"tool {event['tool']}: {text}".removesuffix(": ")
        case "result":
            return f"tool {event['tool']} {'failed' if event['failed'] else 'gave'}: {text or 'nothing'}"
        case "question":
            choices = f" ({', '.join(event['choices'])})" if event["choices"] else ""
            return f"{event['kind']} {event['id']}: {text}{choices}"
        case "answered":
            return f"answer to {event['id']}, by {event['by']}: {text}"
        case "stopped":
            return f"stopped at {text}"
        case "idle":
            return f"turn {event['turn']} ended"
        case name:
            return f"{name}: {text}"
