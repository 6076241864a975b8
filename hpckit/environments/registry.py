"""The table of the kinds of environment."""

from hpckit.environments.base import Environment
from hpckit.environments.inherited import Inherited
from hpckit.spec.experiment import Experiment


def environment_for(experiment: Experiment) -> Environment:
    if Inherited.accepts(experiment):  # Most submits end here, and so import no other kind.
        return Inherited(experiment)
    from hpckit.environments import conda, container, image, pixi, uv, venv

    # The first kind that accepts the experiment is used.
    kinds: list[type[Environment]] = [
        container.Container,
        pixi.Pixi,
        conda.Conda,
        uv.UvLock,
        venv.Venv,
        image.ImagePython,
    ]
    return next(kind for kind in kinds if kind.accepts(experiment))(experiment)
