"""Other libraries, built from their wheels and launched on lanes."""
