"""The source of randomness, and the symbols that the parts of a generated program share."""

import random
from enum import StrEnum, auto
from typing import NamedTuple


class Kind(StrEnum):
    FUNCTION = auto()
    DATA = auto()
    THREAD_LOCAL = auto()


class Symbol(NamedTuple):
    name: str
    kind: Kind
    is_import: bool = False
    is_weak: bool = False


class Choices(random.Random):
    """The random choices for `seed`.

    A program enables only some of the named features (swarm testing). It therefore uses those features densely, and a
    disagreement has few possible causes. Whether a feature is enabled depends only on the seed and on its name.
    """

    def __init__(self, seed):
        super().__init__(seed)
        self._seed = seed
        self._is_enabled = {}
        self._name_count = 0
        self.used_features = set()

    def flip_coin(self, probability=0.5):
        return self.random() < probability

    def use_feature(self, name, probability=1.0, enabled_fraction=0.35):
        """Return true with `probability` if the feature `name` is enabled, as it is in `enabled_fraction` of seeds."""
        if name not in self._is_enabled:
            self._is_enabled[name] = random.Random(f"{self._seed} {name}").random() < enabled_fraction
        if is_used := self._is_enabled[name] and self.flip_coin(probability):
            self.used_features.add(name)
        return is_used

    def choose_subset(self, candidates, probability=0.5):
        return [candidate for candidate in candidates if self.flip_coin(probability)]

    def create_name(self, prefix):
        self._name_count += 1
        return f"{prefix}{self._name_count}"
