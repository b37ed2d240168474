import pytest

import vlmtune
from tests.families.compare import QUICK, losses


def train(output_dir, **settings):
    """The loss of each step."""
    vlmtune.train(output_dir=output_dir, **(QUICK | {"learning_rate": 0.02, "max_steps": 6} | settings))
    return losses(output_dir)


def sampled(names, *by_default):
    """Parameters of which only `by_default` run outside the exhaustive suite."""
    return [pytest.param(name, marks=[] if name in by_default else pytest.mark.exhaustive) for name in names]
