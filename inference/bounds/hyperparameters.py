"""Newton steps on a model's few hyperparameters, whether they are `Learned` or have a prior.

The slope and curvature come from differences between trial values, which need no gradients.
"""

import math

import pyro
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import transform_to

from dpyseg.guides import DPYGuide
from dpyseg.guides.hyperparameters import HyperparameterFactor
from dpyseg.inference.bounds.newton import SPACINGS, newton_step
from dpyseg.inference.bounds.terms import Assignment
from dpyseg.inference.bounds.trials import Trials, Values

FIRST_STEP = 3  # the worst starts have been dropped by then
CLIMBING_GAIN = 0.002  # per superpixel and SVI step, above which a step would soon be outdated
#: A step that gains fewer nats is the last, and leaves about a tenth as many. They double at each
#: step, to outgrow any noise.
LEARNED_GAIN, SAMPLED_GAIN = 0.0005, 1.5
ESTIMATED_GAIN = 0.03  # the same where gains are noisy, for each root of the number of superpixels
STALE_GAIN = 0.02  # per superpixel, by the other factors, after which they start again


class HyperparameterSteps:
    """When a step is due, and the step. One belongs to each optimiser."""

    def __init__(self) -> None:
        self.settled = True  #: False while a step is still to come
        self.settled_below = -math.inf  #: an ELBO above this calls for further steps
        self._wait, self._taken, self._stale = FIRST_STEP, 0, 0.0
        self._learning = self._reopened = False
        self._previous = -math.inf
        self._spacing = torch.tensor(SPACINGS[1])

    def due(self, elbo: float, size: int) -> bool:
        """Call this once in each SVI step, with the ELBO of the one before."""
        self._wait, self._stale = self._wait - 1, elbo + max(STALE_GAIN * size, 5)
        self.settled = self.settled and elbo <= self.settled_below
        climbing, self._previous = elbo - self._previous > max(CLIMBING_GAIN * size, 2), elbo
        return self._wait < 0 and not self.settled and not climbing

    def reopen(self) -> bool:
        """Once the rest has all but arrived, learned numbers get one more round of steps."""
        if self._learning and not self._reopened:
            self.settled, self._taken, self._reopened = False, 0, True
        return not self.settled

    def step(self, trials: Trials) -> tuple[Values, list[Assignment]]:
        """The hyperparameters' next values, and the moves of their own parameters."""
        structure, guide = trials.structure, trials.guide
        factor, store = HyperparameterFactor(guide, structure), pyro.get_param_store()
        rules, count = store.get_state()["constraints"], len(factor.sites)
        names = structure.learned_numbers
        stored = [transform_to(rules[name]).inv(store[name]).reshape(1).cpu() for name in names]
        centre = torch.cat([factor.loc.cpu(), *stored])

        def values(point: Tensor) -> dict[str, Tensor]:
            learned = {
                name: transform_to(rules[name])(x.to(store[name]).view_as(store[name]))
                for name, x in zip(names, point[count:], strict=True)
            }
            return factor.values(point[:count].to(factor.loc)) | learned

        def gain_at(point: Tensor) -> float:
            jacobians = factor.log_jacobian(point[:count]) - factor.log_jacobian(centre[:count])
            return trials.gain(values(point)) + jacobians.item()

        spacing = self._spacing.expand(len(names))
        point, root, self._spacing, gain = newton_step(
            gain_at, centre, factor.scale_tril.cpu(), spacing
        )
        moves = [Assignment(store[n], x, rules[n]) for n, x in values(point).items() if n in names]
        if count:
            moves += [
                Assignment(factor.loc, point[:count]),
                Assignment(factor.scale_tril, root, constraints.lower_cholesky),
            ]
        self._learning = bool(names)
        noisy = trials.estimated and isinstance(guide, DPYGuide)
        least = ESTIMATED_GAIN * trials.data.size**0.5 if noisy else LEARNED_GAIN
        self.settled = gain < (least if names else SAMPLED_GAIN) * 2**self._taken
        self.settled_below, self._previous = self._stale + gain, self._previous + gain
        # A learned number is wanted more exactly, so the rest gets a step to catch up with it.
        self._wait, self._taken = int(self._learning), self._taken + 1
        return values(point), moves
