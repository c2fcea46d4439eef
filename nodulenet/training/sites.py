"""Where in a chest a lesion is hardest to tell from what belongs there. Each function draws a voxel `[3]` of a case."""

from collections.abc import Callable

import numpy as np

from nodulenet.training.cached_case import CachedCase

Site = Callable[[CachedCase, np.random.Generator], np.ndarray]

_DRAWN = 32  # places, of which a site takes one that suits it
_HILAR = 4  # of those, the nearest to the middle of the chest
_MEDIAL = 6  # the nearest to the midline
_LOWEST = 7
_DRAWN_FOR_DENSITY = 256  # Large vessels are rare.
_DENSEST = 6
_OFF_VESSEL_MM = 2.5  # the spread along each axis
_HILAR_WEIGHTS_ZYX = (0.3, 0.5, 1)  # The mediastinum is long, deep and narrow.


def _one_of(places: np.ndarray, ranks: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """One of the `count` of `places[n, 3]` whose `ranks[n]` are lowest."""
    return places[ranks.argsort(kind="stable")[rng.integers(count)]]


def _near_surface(case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    return case.places(rng.random(_DRAWN) ** 2)


def anywhere(case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    """In the lungs, or anywhere in a crop."""
    return case.places(rng.random(1))[0]


def at_pleura(case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    """In the lungs, and more often near their surface."""
    return case.places(rng.random(1) ** 2)[0]


def at_hilum(case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    """Where the bronchi and the pulmonary vessels enter."""
    places = _near_surface(case, rng)
    from_middle = np.linalg.norm((places - places.mean(0)) * _HILAR_WEIGHTS_ZYX, axis=1)
    return _one_of(places, from_middle, _HILAR, rng)


def at_mediastinum(case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    """Beside the heart, the aorta or the spine."""
    places = _near_surface(case, rng)
    sideways = places[:, 2]
    midline = (sideways.min() + sideways.max()) / 2
    return _one_of(places, np.abs(sideways - midline), _MEDIAL, rng)


def on_diaphragm(case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    """At the lungs' bases."""
    places = _near_surface(case, rng)
    return _one_of(places, places[:, 0], _LOWEST, rng)


def on_vessel(case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    """Beside something dense in the lungs' inner half."""
    places = case.places(rng.uniform(0.5, 1, _DRAWN_FOR_DENSITY))
    vessel = _one_of(places, -case.hu_at(places), _DENSEST, rng)
    return vessel + rng.normal(0, _OFF_VESSEL_MM / case.grid.spacing)


MASS_SITES: dict[Site, float] = {anywhere: 0.3, at_hilum: 0.3, at_mediastinum: 0.28, on_diaphragm: 0.12}
NODULE_SITES: dict[Site, float] = {
    anywhere: 0.4,
    on_vessel: 0.35,
    at_hilum: 0.1,
    at_mediastinum: 0.08,
    on_diaphragm: 0.07,
}
# The same places without a lesion, or the place itself would pass for one.
CLEAR_SITES: dict[Site, float] = {at_pleura: 0.3, at_hilum: 0.25, at_mediastinum: 0.3, on_diaphragm: 0.15}


def draw_site(shares: dict[Site, float], case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    """A voxel `[3]` of a chest, from one of the sites, each as often as its share says."""
    sites = list(shares)
    return sites[rng.choice(len(sites), p=list(shares.values()))](case, rng)
