"""What `check` shows of the programs that a study runs, and of its proposer."""

import json
import shlex
from collections.abc import Iterator, Mapping

from trialfleet.results.text import Block, count, few, values
from trialfleet_core.digests import Json
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.space.options import Option
from trialfleet_core.space.space import Space
from trialfleet_workers.evaluators.program import ProgramEvaluator
from trialfleet_workers.evaluators.python import InterpretedEvaluator
from trialfleet_workers.evaluators.reporting import OUT_VARIABLE, SCORER
from trialfleet_workers.evaluators.scorer.program import scorer_of
from trialfleet_workers.models.settings import ModelSettings
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.programs.local_paths import LocalPaths
from trialfleet_workers.proposers.agents.settings import AgentSettings
from trialfleet_workers.proposers.work_tree import TreeProposer
from trialfleet_workers.sandboxes.launcher import WORK

_EXAMPLE_SEED = 1


def describe_program(plan: Plan, space: Space | None, blobs: Mapping[str, bytes]) -> list[Block]:
    binding = plan.evaluator
    kind = find("evaluator", binding.kind, binding.version)
    if not issubclass(kind, ProgramEvaluator):
        return []
    rows = _rows(kind.parse(binding.settings), binding.traits.data, plan, space)
    return [
        Block(f"Evaluator: {binding.kind}", list(rows)),
        *_describe_scorer(plan, blobs),
    ]


def describe_proposer(plan: Plan) -> list[Block]:
    if plan.evolve is None:
        return []
    binding = plan.evolve.proposer
    proposer, rows = find("proposer", binding.kind, binding.version).parse(binding.settings), []
    if isinstance(proposer, ModelSettings):
        rows.append(("model", proposer.model))
    if isinstance(proposer, TreeProposer):
        if "command" in binding.settings:
            rows.append(("runs", shlex.join(binding.settings["command"])))
        rows.append(("in", f"its own copy of the tree, with {proposer.isolation} isolation"))
        rows.append(("timeout", f"{proposer.timeout:.10g} s"))
    if isinstance(proposer, AgentSettings):
        rows.append(("at most", f"{count(proposer.turns, 'turn')} and {count(proposer.checks, 'check')}"))
    return [Block(f"Proposer: {binding.kind}", rows)] if rows else []


def _describe_scorer(plan: Plan, blobs: Mapping[str, bytes]) -> list[Block]:
    if (scorer := scorer_of(data := plan.evaluator.traits.data)) is None:
        return []
    theirs, ours = (json.loads(blobs[one["files"]]) for one in (data, data[SCORER]))
    alone = sorted({*ours, *plan.evaluator.sealed} - theirs.keys())
    rows = [
        ("runs", shlex.join(scorer.command)),
        ("in", f"its own folder, with {scorer.isolation} isolation"),
        ("timeout", f"{scorer.timeout:.10g} s"),
    ]
    return [
        Block(
            "Scorer:",
            [*rows, ("gets", few(scorer.inputs) or "no file"), ("alone has", few(alone) or "no file")],
        )
    ]


def _rows(
    evaluator: ProgramEvaluator, data: Json, plan: Plan, space: Space | None
) -> Iterator[tuple[str, str]]:
    paths = LocalPaths.of(data)
    if isinstance(evaluator, InterpretedEvaluator):
        yield "calls", evaluator.target
    else:
        option = _example(plan, space)
        out = WORK if evaluator.sandbox.confines else f"${OUT_VARIABLE}"
        program, *arguments = evaluator.command_for(EvaluateRequest(option, (), _EXAMPLE_SEED), data, out)
        if option.params and not plan.evolve:
            yield "for", values(option.params)
        yield "runs", " ".join(_quoted(one) for one in (paths.program or program, *arguments))
    if variables := evaluator.literal_variables:
        hidden = dict.fromkeys(evaluator.secret_literals(), "****")
        yield "with", " ".join(f"{name}={shlex.quote(text)}" for name, text in (variables | hidden).items())
    yield "in", paths.cwd or f"a private copy of the pinned files, with {evaluator.isolation} isolation"
    by_default = "timeout" not in evaluator.model_fields_set
    yield "timeout", f"{evaluator.timeout:.10g} s" + " (the default)" * by_default


def _example(plan: Plan, space: Space | None) -> Option:
    if given := (plan.design.first[0] if plan.design.first else plan.baseline):
        return Option.of(given)
    return space.sample(1, plan.seed)[0] if space else Option.of({})


def _quoted(argument: str) -> str:
    """As a shell takes it, where the output folder is a variable."""
    parts = argument.split(f"${OUT_VARIABLE}")
    return f'"${OUT_VARIABLE}"'.join(shlex.quote(part) if part or len(parts) == 1 else "" for part in parts)
