"""Gives each of a study's programs its own share of `[gateway]`, when the study is planned."""

from collections.abc import Mapping
from dataclasses import replace

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Reserves, Traits
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import StudySpec
from trialfleet_workers.gateway.settings import Caps, GatewaySettings
from trialfleet_workers.gateway.tools import Tool
from trialfleet_workers.models.settings import NEEDS_PRICE
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.confinement import Confinement

ROLES = ("evaluator", "proposer", "forecaster")
AGENT_CAPS = {"model_calls": 500, "tokens": 20_000_000, "tool_calls": 500}
"""An agent sends its whole conversation with every call, so its tokens grow with the square of its calls."""
AGENT_OUTPUT_TOKENS = 16_384
"""Enough to write a long file in one reply, and no more than common models accept."""
AGENT_CALLS_THAT_MUST_FIT = 20


def with_gateway(
    traits: Traits, program: Confinement, pinning: Pinning, models: Json | None = None, agent: bool = False
) -> Traits:
    """Add the study's gateway, if it has one, to the traits of the plug-in that runs `program`.

    `models` are served beside the study's. An `agent` has higher default caps.
    """
    role = pinning.place.rpartition(".")[2]
    if (table := _table_for(role, pinning.study, models or {})) is None:
        return traits
    table = _with_inherited_sandbox(table, program)
    settings = _for_agent(table) if agent else GatewaySettings.parse(table, "gateway")
    own_keys = {*program.passed_variables, *program.literal_variables}
    if role == "forecaster" and any(model.key_variable in own_keys for model in settings.models.values()):
        return traits  # it calls a model itself, as it had to before forecasters had the gateway
    _check_models(settings, program, pinning)
    tools = {name: _bind_tool(name, tool, program, pinning) for name, tool in settings.tools.items()}
    confined = traits.confined and all(tool.confined for tool in tools.values())
    if settings.models and not confined:
        pinning.warnings.append(
            'with isolation = "process", a program can bypass the gateway and its [gateway] caps; '
            'use "bubblewrap" or "podman" to enforce them'
        )
    reserves: Reserves = "worst case"
    if settings.models and agent:
        reserves = "what is left"
    elif settings.models and pinning.rules.shared_gateway and _is_shared(pinning.study):
        reserves = "once it calls"
    _warn_of_budget(settings, reserves, pinning)
    data = {
        "settings": settings.model_dump(mode="json", exclude_defaults=True),
        "tools": {name: tool.data for name, tool in tools.items()},
    }
    changes = {"metered": bool(settings.models), "confined": confined, "reserves": reserves}
    return traits.model_copy(update={"data": traits.data | {"gateway": data}, **changes})


def max_gateway_usage(data: Json) -> Usage:
    """The most that one execution of a program can use. `data` is that of its traits or its context."""
    return GatewaySettings.parse(data["gateway"]["settings"]).max_usage if "gateway" in data else Usage()


def _table_for(role: str, study: StudySpec, own_models: Json) -> Json | None:
    """`[gateway]` with this role's caps in place of the shared ones; `None` if it offers the role nothing."""
    if study.gateway is None and not own_models:
        return None
    table = dict(study.gateway or {})
    caps = {name: Caps.parse(table.pop(name), f"gateway.{name}") for name in ROLES if name in table}
    for name in caps.keys() - _programs(study):
        raise BadInput(f"[gateway.{name}] has no effect, since the study has no {name} that runs a program")
    offers = bool(table.get("models") or table.get("tools"))
    if own_models:
        shared = table.get("models", {})
        table["models"] = {**shared, **own_models} if isinstance(shared, Mapping) else shared
    table |= caps[role].model_dump(exclude_none=True) if role in caps else {}
    if role == "forecaster":  # a tool may know outcomes, which a control arm's forecaster must not
        table.pop("tools", None)
    for cap, offer in (("model_calls", "models"), ("tool_calls", "tools")):
        if role in caps and getattr(caps[role], cap) == 0:
            table = {key: value for key, value in table.items() if key not in (cap, offer)}
    is_empty = not (table.get("models") or table.get("tools"))
    return None if is_empty and (offers or (study.proposer or {}).get("kind") == "tools") else table


def _programs(study: StudySpec) -> set[str]:
    """The roles that may run a program."""
    forecasters = [study.forecaster, *(arm.forecaster or {} for arm in study.arms.values())]
    runs = {
        "evaluator": True,
        "proposer": study.proposer is not None and study.proposer.get("kind") != "llm",
        "forecaster": any(table.get("kind") == "command" for table in forecasters),
    }
    return {role for role, may in runs.items() if may}


def _is_shared(study: StudySpec) -> bool:
    """Whether the models may be there for another program than the one that is being bound."""
    return len(_programs(study)) > 1


def _for_agent(table: Json) -> GatewaySettings:
    """A model's replies may be longer by default, unless the caps are too tight for many such calls."""
    settings = GatewaySettings.parse(AGENT_CAPS | table, "gateway")
    models = dict(settings.models)
    for name, model in settings.models.items():
        longest = model.cost(0, AGENT_OUTPUT_TOKENS * AGENT_CALLS_THAT_MUST_FIT)
        if "max_output_tokens" not in model.model_fields_set and not longest.exceeds(settings.caps):
            models[name] = model.model_copy(update={"max_output_tokens": AGENT_OUTPUT_TOKENS})
    return settings.model_copy(update={"models": models})


def _warn_of_budget(settings: GatewaySettings, reserves: Reserves, pinning: Pinning) -> None:
    if not (limit := settings.max_usage.exceeds(pinning.study.budget)):
        return
    amount = f"{limit} = {getattr(settings.max_usage, limit)}"
    if reserves == "worst case":
        pinning.warnings.append(
            f"no evaluation can start: each reserves {amount}, which is more than the budget; set a lower "
            f"cap in [gateway] {limit}"
        )
    elif reserves == "what is left":
        pinning.warnings.append(
            f"a proposal may use {amount}, which is more than the budget, so each reserves all that is left "
            f"and they run one at a time; set a cap in [gateway.proposer] {limit}"
        )


def _with_inherited_sandbox(table: Json, program: Confinement) -> Json:
    """A tool's arguments come from the program, so by default it is confined as the program is."""
    if not isinstance(tools := table.get("tools"), Mapping):
        return table

    def confined(tool: object) -> object:
        if not isinstance(tool, dict) or tool.get("isolation", program.isolation) != program.isolation:
            return tool
        return {"isolation": program.isolation, "image": program.image} | tool

    return table | {"tools": {name: confined(tool) for name, tool in tools.items()}}


def _check_models(settings: GatewaySettings, program: Confinement, pinning: Pinning) -> None:
    study = pinning.study
    priced = {
        "[budget]": study.budget.usd is not None,
        "[gateway]": settings.usd,
        "[metrics]": "usd" in study.metrics,
    }
    for name, model in settings.models.items():
        place = f"[gateway.models.{name}]"
        if model.price is None and (table := next(filter(priced.get, priced), None)):
            raise BadInput(f"{table} usd {NEEDS_PRICE.format(place=place)}")
        if model.key_variable in (*program.passed_variables, *program.literal_variables):
            raise BadInput(
                f"[{pinning.place}] env passes {model.key_variable}, the key of {place}, so the program "
                "could bypass the caps; remove it, since the gateway adds the key"
            )
        if cap := model.max_usage(model.request({}, 0)).exceeds(settings.caps):
            raise BadInput(
                f"[gateway] {cap} is too low for one call to {place}, which may write "
                f"{model.max_output_tokens:,} tokens; raise it, or lower max_output_tokens"
            )


def _bind_tool(name: str, tool: Tool, program: Confinement, pinning: Pinning) -> Traits:
    place = f"gateway.tools.{name}"
    if tool.image not in (None, program.image):
        raise BadInput(f"[{place}] must use the same image as [{pinning.place}], which the run pins")
    return tool.bind(replace(pinning, place=place))
