"""How many threads a bag is worth."""

TILES_WORTH_THREADS = 256


def use_threads(tiles: int, cores: int) -> None:
    """On a small bag, threads spend longer waiting for each other than working."""
    import torch

    torch.set_num_threads(cores if tiles >= TILES_WORTH_THREADS else 1)
