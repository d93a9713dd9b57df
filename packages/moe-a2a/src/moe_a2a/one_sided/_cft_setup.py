"""Switches CFT on, if it carries a known token on every rank. This has never run on a fabric."""

from __future__ import annotations

import logging

import torch

from mnnvl_memory import HandleType, PeerGroup, PeerMemory, SetupError
from mnnvl_memory.endpoints import create_endpoints
from mnnvl_memory.votes import vote

from ._exchange import Exchange
from ._protocols._options import Options, Thresholds
from ._shapes import CombineShape, DispatchShape

logger = logging.getLogger(__name__)

_PROOF_TIMEOUT_SEC = 10
_ONLY_CFT = Thresholds(
    sentinel_max_tokens=0, cft_max_tokens_for_dispatch=1, cft_max_tokens_for_combine=1
)


def may_have_cft(group: PeerGroup) -> bool:
    """Whether CFT is worth an inbox on this rank. Only `start_cft` decides whether it is used."""
    if group.handle_type is not HandleType.FABRIC:
        return False
    return torch.cuda.get_device_capability(group.device)[0] == 10


def start_cft(exchange: Exchange, memory: PeerMemory) -> bool:
    """Whether `exchange`, over `memory`, may now plan CFT steps. Collective. Reset it next."""
    endpoints = create_endpoints(memory)
    if endpoints is None:
        return False

    def prepare() -> Exchange:
        workspace = memory.as_torch_strided_tensor(torch.uint8)
        trial = Exchange(workspace, exchange.layout, memory.rank, timeout_sec=_PROOF_TIMEOUT_SEC)
        for each in exchange, trial:
            each.load_cft_kernels(endpoints.base_id)
        trial.reset()
        return trial

    try:
        trial = vote(memory.group.comm, "loading the CFT kernels", prepare)
        with trial._monitor.trial():
            vote(memory.group.comm, "a known-answer CFT round", lambda: _prove(trial))
    except SetupError as refusal:
        if refusal.rank_lost:
            raise
        logger.warning("CFT is off, because %s", refusal)
        endpoints.close()
        return False
    return True


def _prove(exchange: Exchange) -> None:
    """Send one token to the next rank, and have it come back."""
    ranks, rank, device = exchange.layout.world_size, exchange.rank, exchange.device
    rows = torch.arange(1, 4 * ranks + 1, dtype=torch.float32, device="cpu").view(ranks, 4)
    ids = torch.tensor([[(rank + 1) % ranks]], dtype=torch.int32, device="cpu").to(device)
    row = rows[rank : rank + 1].to(device)
    returned = torch.empty_like(row)
    shape = DispatchShape(
        tokens=1,
        rows=1,
        top_k=1,
        num_experts=ranks,
        row_bytes=(ids.nbytes, row.nbytes),
        dtypes=(ids.dtype, row.dtype),
        ids_payload=0,
    )
    dispatch = exchange.plan_dispatch(shape, Options(sms=1, thresholds=_ONLY_CFT))
    exchange.dispatch(dispatch, ids, [ids, row])
    received_ids, received = (payload.cpu() for payload in dispatch.payloads)
    combine = exchange.plan_combine(CombineShape(row.shape[1], row.dtype), pdl=True)
    exchange.combine(combine, received.to(device), returned)
    is_right = torch.equal(returned.cpu()[0], rows[rank])
    exchange.check()
    if not is_right or received_ids[rank - 1] != rank:
        raise RuntimeError("the rows that arrived are wrong")
