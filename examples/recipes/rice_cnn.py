"""The rice network. Its comparison sweeps kernel size and pooling."""

from functools import partial

from runner import make_parser, run_recipe

from leafspot import recipes

SMALL_OVERRIDES = {"widths": (16, 32, 64)}

if __name__ == "__main__":
    arguments = make_parser(__doc__, "a directory for each class").parse_args()
    make_recipe = partial(
        recipes.rice_cnn, arguments.root, **SMALL_OVERRIDES if arguments.small else {}
    )
    variants = {
        f"{size} x {size}, {pooling}": partial(make_recipe, kernel_size=size, pooling=pooling)
        for pooling in ("max", "mean")
        for size in (9, 5, 7, 11)  # the published best first, as the baseline
    }
    run_recipe(arguments, make_recipe, variants)
