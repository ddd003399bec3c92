"""`reference`: MCMC on the model of a fit, against which to judge its guide."""

import torch

from dpyseg.analysis.predictive import fitted_structure
from dpyseg.analysis.reference import Reference
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.inference.reference.run import Sampler
from dpyseg.models.isolation import isolated, single_threaded
from dpyseg.preprocessing.checks import check_count, check_seed
from dpyseg.preprocessing.exclusion import public

MOST_CHAINS, MOST_SWEEPS = 32, 10**6


@public
def reference(
    fit: SegmentationFit,
    *,
    draws: int = 400,
    chains: int = 4,
    warmup: int | None = None,
    annealing: int | None = None,
    progress: bool = False,
    seed: int = 0,
) -> Reference:
    """Run MCMC on a fit's model, and estimate its evidence more tightly than the ELBO does.

    Parameters
    ----------
    fit
        A fit of a segmentation model. Settings that are `Learned` stay at their fitted values.
    draws
        How many sweeps each chain keeps.
    chains
        The first begins at the fit, and the others far from it, so that R-hat can tell whether
        they have met.
    warmup
        The sweeps that each chain first throws away. The default is half of `draws`.
    annealing
        The sweeps in each chain's run that estimates the evidence. The default is `draws`.
    progress
        Whether to show a progress bar.
    seed
        The same seed gives the same draws.

    Returns
    -------
    Reference
        The draws, their R-hat and ESS, the evidence, and the guide's distance from them.

    Raises
    ------
    ValueError
        If the sampler does not cover all that the model declares. The message names the site.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> few = dpyseg.preprocessing.Watershed(50)
    >>> data = dpyseg.preprocess(skimage.data.coffee()[::4, ::4], superpixels=few)
    >>> fit = dpyseg.fit(dpyseg.models.DPY(), data)
    >>> posterior = dpyseg.reference(fit, draws=12)  # far too few
    >>> posterior.converged, posterior.log_evidence > fit.elbo
    (False, True)
    """
    if not isinstance(fit, SegmentationFit):
        raise TypeError(
            f"reference takes the fit of a segmentation model, not {type(fit).__name__}: what "
            "dpyseg.fit returns, or the .fit of a Segmentation. Topic models have dpyseg.gibbs"
        )
    check_count("draws", draws, MOST_SWEEPS, least=4)
    check_count("chains", chains, MOST_CHAINS, least=2)
    warmup = draws // 2 if warmup is None else warmup
    annealing = draws if annealing is None else annealing
    check_count("warmup", warmup, MOST_SWEEPS, least=0)
    check_count("annealing", annealing, MOST_SWEEPS)
    check_seed(seed)
    with isolated(seed), single_threaded(), torch.no_grad():
        sampler = Sampler(fit, fitted_structure(fit), seed)
        return Reference(fit, sampler.run(chains, draws, warmup, annealing, progress))
