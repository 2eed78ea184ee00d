"""A ranker passes on as many matches as a later pod reorders, so that pages share one list."""

from dataclasses import replace

from flowrt.loading import parameters
from flowrt.query import FUSION_DEPTH
from flowrt.spec.model import PodSpec


def with_enough_kept(pods: tuple[PodSpec, ...]) -> tuple[PodSpec, ...]:
    wanted, changed = 0, []
    for pod in reversed(pods):
        if executor := pod.executor:
            cls, recipe = executor.cls, executor.recipe
            if hasattr(cls, "reorders"):
                wanted = max(wanted, min(cls.reorders(recipe.arguments), FUSION_DEPTH))
            elif wanted and hasattr(cls, "asks") and "keep" in parameters(cls):
                recipe = replace(recipe, arguments={"keep": wanted, **recipe.arguments})
                pod = replace(pod, executor=replace(executor, recipe=recipe))
        changed.append(pod)
    return tuple(reversed(changed))
