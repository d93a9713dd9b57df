"""Programs also take DeepEP's events from `deep_ep.utils`."""

from ._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
