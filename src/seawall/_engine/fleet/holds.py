"""Quarantine holds, shared through the store."""

from seawall._store import Store, key_of

NAMESPACE = "holds"


def release_hold(store: Store, dependency: str, mark: str) -> bool:
    """Lift a hold in every process. False if the input is not held."""
    return store.delete(NAMESPACE, key_of(dependency, mark))
