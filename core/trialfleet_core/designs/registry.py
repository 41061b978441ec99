"""Choosing a run's design. This is the only place that asks which one a plan has."""

from trialfleet_core.designs.async_evolve.design import AsyncEvolveDesign
from trialfleet_core.designs.asynchronous.design import AsyncDesign
from trialfleet_core.designs.evolve.design import EvolveDesign
from trialfleet_core.designs.interface import Design
from trialfleet_core.designs.rounds.design import RoundsDesign
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.study.spec import StudySpec


def design_class(source: Plan | StudySpec) -> type[Design]:
    if source.design.kind == "async":
        return AsyncEvolveDesign if source.evolve else AsyncDesign
    return EvolveDesign if source.evolve else RoundsDesign


def design_of(plan: Plan) -> Design:
    return design_class(plan)(plan)
