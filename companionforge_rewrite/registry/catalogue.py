"""The ops that this release knows."""

from collections.abc import Iterable

from companionforge_rewrite.errors import ContractError
from companionforge_rewrite.registry.attention import SPARSE_WINDOW_ATTENTION
from companionforge_rewrite.registry.conv import SPARSE_CONV3D
from companionforge_rewrite.registry.mesh import MESH_TOPOLOGY_EXTRACT
from companionforge_rewrite.registry.resample import (
    SPARSE_DOWNSAMPLE,
    SPARSE_SUBDIVIDE,
    SPARSE_UPSAMPLE,
)
from companionforge_rewrite.registry.spec import DOMAIN, VERSION, Op

OPS = (
    SPARSE_CONV3D,
    SPARSE_WINDOW_ATTENTION,
    SPARSE_DOWNSAMPLE,
    SPARSE_UPSAMPLE,
    SPARSE_SUBDIVIDE,
    MESH_TOPOLOGY_EXTRACT,
)

# On saving a model, onnxruntime gives this version to each custom domain that it did not import.
UNSTATED_VERSION = 1000


def check_import(version: int, newest: int = VERSION) -> None:
    """Refuse a model from a later release, whose ops may mean something else."""
    if version > newest and version != UNSTATED_VERSION:
        raise ContractError(
            f"the model imports {DOMAIN} version {version}, but this release knows up to "
            f"version {newest}: upgrade companionforge-rewrite"
        )


def lookup(domain: str, op_type: str, version: int = VERSION, ops: Iterable[Op] = OPS) -> Op:
    """Return the newest version of an op that is not above the model's import."""
    version = 1 if version == UNSTATED_VERSION else version
    in_domain = [op for op in ops if op.domain == domain]
    if in_domain:
        check_import(version, max(op.since_version for op in in_domain))
    versions = [op for op in in_domain if op.name == op_type and op.since_version <= version]
    if not versions:
        raise ContractError(f"unknown op {op_type!r} in {domain!r} version {version}")
    return max(versions, key=lambda op: op.since_version)
