"""OpenAI's Responses API."""

from collections.abc import Iterator, Sequence

from trialfleet_core.digests import Json
from trialfleet_workers.models.apis.interface import Api, Event, as_object, objects_in, openai_tokens
from trialfleet_workers.models.settings import ModelSettings, Tokens

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_STREAMED_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


class Responses(Api):
    path = "responses"

    def request(self, settings: ModelSettings, parameters: Json, seed: int) -> Json:
        body = {"temperature": settings.temperature, **parameters}
        if settings.reasoning_effort:
            body["reasoning"] = {"effort": settings.reasoning_effort, **as_object(body.get("reasoning"))}
        return settings.completed(body, "max_output_tokens")

    def is_finished(self, reply: Json) -> bool:
        ended = reply.get("status") in (None, "completed", "incomplete")
        return ended and isinstance(reply.get("output"), list) and not reply.get("error")

    def tokens(self, usage: Json) -> Tokens | None:
        return openai_tokens(usage, "input_tokens", "output_tokens")

    def is_last(self, event: Event) -> bool:
        return event.fields.get("type") in _LAST_EVENTS

    def assemble(self, events: Sequence[Event]) -> Json | None:
        objects = [event.fields for event in events]
        if not events or not self.is_last(events[-1]):
            return next((one for one in objects if one.get("type") == "error" or one.get("error")), None)
        last = objects[-1]
        reply = {"status": last["type"].removeprefix("response."), **as_object(last.get("response"))}
        # Some servers leave the output out of the last event.
        items = [one.get("item") for one in objects if one.get("type") == "response.output_item.done"]
        return reply | {"output": reply.get("output") or items}

    def events(self, reply: Json) -> Iterator[Event]:
        begun: Json = {**reply, "status": "in_progress", "output": [], "usage": None}
        events = [Event.named("response.created", response=begun)]
        for index, item in enumerate(objects_in(reply["output"])):
            events += _item_events(item, index)
        events.append(Event.named(f"response.{reply.get('status') or 'completed'}", response=reply))
        return (Event(one.data | {"sequence_number": at}, one.name) for at, one in enumerate(events))


def _item_events(item: Json, index: int) -> Iterator[Event]:
    place = {"output_index": index, "item_id": item.get("id")}
    if item.get("type") == "message":
        yield Event.named("response.output_item.added", output_index=index, item={**item, "content": []})
        for at, part in enumerate(objects_in(item.get("content"))):
            yield from _part_events(part, {**place, "content_index": at})
    elif streamed := _STREAMED_FIELDS.get(str(item.get("type"))):
        field, name = streamed
        yield Event.named("response.output_item.added", output_index=index, item={**item, field: ""})
        yield Event.named(f"{name}.delta", **place, delta=item.get(field))
        yield Event.named(f"{name}.done", **place, **{field: item.get(field)})
    else:
        yield Event.named("response.output_item.added", output_index=index, item=item)
    yield Event.named("response.output_item.done", output_index=index, item=item)


def _part_events(part: Json, place: Json) -> Iterator[Event]:
    is_text = part.get("type") == "output_text"
    yield Event.named("response.content_part.added", **place, part={**part, "text": ""} if is_text else part)
    if is_text:
        yield Event.named("response.output_text.delta", **place, delta=part.get("text"), logprobs=[])
        yield Event.named("response.output_text.done", **place, text=part.get("text"), logprobs=[])
    yield Event.named("response.content_part.done", **place, part=part)
