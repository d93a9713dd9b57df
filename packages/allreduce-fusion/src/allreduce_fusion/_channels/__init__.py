"""How the rows of a round travel: by kernel, through host memory, or by torch.distributed."""
