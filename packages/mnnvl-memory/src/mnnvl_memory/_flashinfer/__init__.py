"""FlashInfer's memory classes, built on `PeerMemory`."""
