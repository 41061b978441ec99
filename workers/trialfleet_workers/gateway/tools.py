"""Named tools: pinned commands that a program can have run outside its own sandbox."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import field_validator

from trialfleet_core.digests import Json, encode
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.programs.program import Command, Invocation, Program


class Tool(Program):
    command: Command
    description: str = ""
    parameters: Json = {"type": "object"}

    @field_validator("parameters")
    @classmethod
    def _plain_json(cls, parameters: Json) -> Json:
        try:
            encode(parameters)
        except (TypeError, ValueError):
            raise ValueError("must be a JSON schema, with no dates and only finite numbers") from None
        return parameters

    def arguments(self) -> Sequence[str]:
        return self.command

    def definition(self, name: str) -> Json:
        """The tool's definition in the form that a chat request's `tools` takes."""
        function = {"name": name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def use(self, arguments: Json, seed: int, data: Json, context: Context) -> Json:
        """Run the tool in a new sandbox. `data` comes from the tool's `bind`. `context` is not changed."""
        prepared = context.prepared if self.image else {}
        own = replace(context, data=data, prepared=prepared, sealed={}, observed={}, attachments={})
        result = self.run(Invocation(self.command, arguments, env={"TRIALFLEET_SEED": str(seed)}), own)
        return {"output": result.stdout.kept().decode(errors="replace"), "error": result.failure}
