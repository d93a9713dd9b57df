"""FlashInfer's memory classes, as fronts on `PeerMemory`."""
