"""A model in memory, and the rules by which several act as one."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autoseg.errors import InputError
from autoseg.inference.card import Choices, Groups, ModelCard
from autoseg.networks.base import Network
from autoseg.records import digest


@dataclass(frozen=True, eq=False)
class Model:
    """Networks that take the same tiles, such as the folds of a run. Their logits are averaged."""

    card: ModelCard
    networks: Sequence[Network]
    previous: Sequence["Model"] = ()  # in a cascade, the ensemble whose mask is a further input


def identity(model: Model) -> str:
    """A key that changes with anything that may change a mask, wherever the model is stored."""
    weights = hashlib.sha256()
    for network in model.networks:
        for tensor in network.state_dict().values():
            weights.update(tensor.contiguous().numpy().data)
    return digest([model.card, weights.hexdigest(), [identity(m) for m in model.previous]])


def merge_alike(models: Sequence[Model]) -> list[Model]:
    """Join the models that take the same tiles."""
    kinds: dict[object, list[Model]] = {}
    for model in models:
        c = model.card
        inputs = (c.preprocessing, c.cascade, c.position_axis)
        tiles = (*inputs, c.patch, c.tile, c.overlap, c.mirror_axes, c.shift_mirrored)
        # A tile that grows must suit every network's poolings.
        poolings = str(c.network.arguments.get("strides")) if c.tile else None
        kinds.setdefault((c.labels, tiles, poolings), []).append(model)
    return [_merge(alike) for alike in kinds.values()]


def _merge(models: Sequence[Model]) -> Model:
    seen = {image for model in models for image in model.card.provenance.trained_on}
    made = replace(models[0].card.provenance, trained_on=tuple(sorted(seen)))
    return Model(
        replace(models[0].card, choices=vote(models), provenance=made),
        [network for model in models for network in model.networks],
        merge_alike([earlier for model in models for earlier in model.previous]),
    )


def vote(models: Sequence[Model]) -> Choices:
    """What more than half of the networks chose. A tie takes the option that does less."""
    ballots = [model.card.choices for model in models for _ in model.networks]
    counts = Counter(group for ballot in ballots for group in dict.fromkeys(ballot.keep_largest))
    groups: Groups = tuple(group for group, count in counts.items() if 2 * count > len(ballots))
    if any(ballot.keep_largest != groups for ballot in ballots):
        groups = tuple(sorted(groups, key=len, reverse=True))  # a union goes before its members
    # What one network's training labels show to be real is real, so the smallest limit holds.
    limits = [dict(ballot.remove_below_ml) for ballot in ballots]
    smallest = ((value, min(limit.get(value, 0) for limit in limits)) for value in limits[0])
    mirror = 2 * sum(ballot.mirror for ballot in ballots) > len(ballots)
    return Choices(mirror, groups, tuple((value, ml) for value, ml in smallest if ml))


def check_alike(models: Sequence[Model]) -> None:
    """Refuse an ensemble whose members would not mean the same by an input or an output."""
    if not models:
        raise InputError("There is no model to predict with. Give at least one.")
    first, *others = (_meaning(model.card) for model in models)
    for other in others:
        for key in first:
            if first[key] != other[key]:
                raise InputError(
                    f"These models cannot predict together: one has the {key} {first[key]} and "
                    f"another {other[key]}. Choose models that were trained for the same task."
                )


def _meaning(card: ModelCard) -> dict[str, object]:
    return {
        "labels": [(s.name.casefold(), s.values) for s in card.labels.structures],
        "region order": card.labels.region_order,
        "channels": [channel.name.casefold() for channel in card.preprocessing.channels],
    }
