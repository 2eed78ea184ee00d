"""What set the pace of a run, and which setting would help."""

from collections.abc import Mapping
from dataclasses import replace

from flowrt.executor import MAX_AUTO_REPLICAS
from flowrt.routing.lane import PodStats
from flowrt.runtime.cores import usable_cores
from flowrt.runtime.index_run import Report
from flowrt.runtime.planner import is_indexer, pool_of
from flowrt.spec.model import FlowSpec, PodSpec

# A pod that is busy for less of the time than this is not what holds a run back.
_BOTTLENECK_SHARE = 0.6
_SECONDS_WORTH_ADVICE = 2.0


def busiest_pod(pods: Mapping[str, PodStats]) -> str | None:
    worked = [name for name, stats in pods.items() if stats.busy_seconds]
    return max(worked, key=lambda name: pods[name].busy_seconds / pods[name].workers, default=None)


def busy_share(report: Report, stats: PodStats) -> float:
    """Of the time after the slowest pod had started, since little moves before that."""
    working = report.seconds - max(each.starting_seconds for each in report.pods.values())
    return min(1.0, stats.busy_seconds / stats.workers / max(working, 1e-3))


def bottleneck_line(report: Report, spec: FlowSpec) -> str | None:
    if report.seconds < _SECONDS_WORTH_ADVICE or not (name := busiest_pod(report.pods)):
        return None
    starting, last = max((stats.starting_seconds, pod) for pod, stats in report.pods.items())
    if starting > report.seconds / 2:
        return f"bottleneck: start-up; {last} took {starting:.1f} s to start"
    stats = report.pods[name]
    if (share := busy_share(report, stats)) < _BOTTLENECK_SHARE:
        return (
            f"bottleneck: reading the input; the busiest pod, {name}, "
            f"worked {share:.0%} of the time"
        )
    pod = next(each for each in spec.pods if each.name == name)
    advice = _advice(pod, stats.workers, bool(spec.ray))
    return f"bottleneck: {name}, busy {share:.0%} of the time; {advice}"


def _advice(pod: PodSpec, workers: int, on_ray: bool) -> str:
    assert pod.executor
    cls, cores = pod.executor.cls, usable_cores()
    if cls.is_async():
        return "raise its `concurrency`, if the service that it calls allows"
    if is_indexer(pod):
        return f"give it `shards: {2 * workers}`, in a new workspace"
    if pod.stateful:
        return f"give it `shards: {2 * workers}`, or a larger `batch_size`"
    if on_ray:
        return "give it `replicas: auto`, or the cluster more nodes"
    auto = pod.options.model_copy(update={"replicas": "auto", "shards": 1})
    most = pool_of(replace(pod, options=auto), cores, {}).replicas
    # Less than the default means a real limit, such as that of an encoder on a GPU.
    if most >= min(cores, MAX_AUTO_REPLICAS):
        most = cores
    if workers < most:
        return f"give it `replicas: {min(most, 4 * workers)}`"
    if most < cores:
        return "it has as many `replicas` as are likely to help"
    return f"it has a worker on each of {cores} cores, so more `replicas` help only if it waits"
