"""Groups that span several NVLink domains: finding them, and the network between them."""

from .._groups import split
from ._find import Domains, find_domains
from ._messages import RAIL
from ._rail import Rail
from ._workspace import TieredWorkspace

__all__ = ["RAIL", "Domains", "Rail", "TieredWorkspace", "find_domains", "split"]
