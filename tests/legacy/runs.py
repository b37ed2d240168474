import vlmtune
from tests.families.compare import QUICK, losses


def train(output_dir, **settings):
    """The loss of each step."""
    vlmtune.train(output_dir=output_dir, **(QUICK | {"learning_rate": 0.02, "max_steps": 6} | settings))
    return losses(output_dir)
