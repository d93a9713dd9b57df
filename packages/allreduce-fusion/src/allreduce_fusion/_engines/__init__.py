"""What `plugin` changes in FlashInfer, vLLM and SGLang. It follows their releases."""
