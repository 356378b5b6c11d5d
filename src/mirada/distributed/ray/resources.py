"""What a Ray cluster has, and how many actors fit on it."""

from collections.abc import Mapping, Sequence

from mirada.core.checks import check_setting as check
from mirada.core.errors import SettingError

PLACING_SECONDS = 30
"""How long to wait for resources that the cluster has, but that other work holds."""
STARTING_SECONDS = 300

Resources = Mapping[str, float]
"""A node's amount of each kind of resource, such as "CPU" and "GPU"."""


def live_nodes() -> dict[str, Resources]:
    """The resources of each living node, by its id."""
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def uses_gpus(device: str, cluster: Sequence[Resources]) -> bool:
    check.that(":" not in device, "device", "auto, cpu or cuda on Ray, which chooses the cards", device)
    return device == "cuda" or (device == "auto" and any(node.get("GPU") for node in cluster))


def capacity(cluster: Sequence[Resources], kind: str, each: int) -> int:
    """How many actors fit, if every one needs `each` of that kind of resource on one node."""
    return sum(int(node.get(kind, 0)) // each for node in cluster)


def check_capacity(cluster: Sequence[Resources], kind: str, each: int, count: int, what: str) -> None:
    most = capacity(cluster, kind, each)
    if most < count:
        total = sum(node.get(kind, 0) for node in cluster)
        nodes = "1 node" if len(cluster) == 1 else f"{len(cluster)} nodes"
        raise SettingError(
            f"the Ray cluster has room for {most} of {count} {what} with {each} {kind} each:"
            f" it has {total:g} {kind} on {nodes}"
        )


def busy_error(kind: str, wanted: int) -> SettingError:
    import ray

    free = ray.available_resources().get(kind, 0)
    total = ray.cluster_resources().get(kind, 0)
    return SettingError(f"Ray found no place for {wanted} {kind}: {free:g} of the cluster's {total:g} are free")
