"""`python -m ep_backends`, which is what torchrun starts."""

from ._cli import app

if __name__ == "__main__":
    app(prog_name="ep-backends")
