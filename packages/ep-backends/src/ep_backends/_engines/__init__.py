"""What changes with the releases of vLLM, SGLang and FlashInfer. `plugin` is the way in."""
