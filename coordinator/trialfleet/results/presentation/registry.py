"""The presentation of each design."""

from trialfleet.results.history import History
from trialfleet.results.presentation.async_evolve import AsyncEvolvePresentation
from trialfleet.results.presentation.asynchronous import AsyncPresentation
from trialfleet.results.presentation.evolve import EvolvePresentation
from trialfleet.results.presentation.interface import Presentation
from trialfleet.results.presentation.rounds import RoundsPresentation
from trialfleet_core.designs.async_evolve.design import AsyncEvolveDesign
from trialfleet_core.designs.asynchronous.design import AsyncDesign
from trialfleet_core.designs.evolve.design import EvolveDesign
from trialfleet_core.designs.interface import Design
from trialfleet_core.designs.rounds.design import RoundsDesign

_PRESENTATIONS: dict[type[Design], type[Presentation]] = {
    RoundsDesign: RoundsPresentation,
    EvolveDesign: EvolvePresentation,
    AsyncDesign: AsyncPresentation,
    AsyncEvolveDesign: AsyncEvolvePresentation,
}


def presentation_of(history: History) -> Presentation:
    return _PRESENTATIONS[type(history.design)](history)
