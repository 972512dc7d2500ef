"""The tea detector. Its comparison adds small anchors, then the pyramid, then Rank & Sort."""

from functools import partial

from runner import make_parser, run_recipe

from leafspot import recipes

SMALL_OVERRIDES = {
    "backbone": "mobilenetv2_100.ra_in1k",
    "width": 48,
    "hidden": 128,
    "pool_size": 5,
    "data": {"image_size": 448, "window": 448, "crop": 192, "batch_size": 4},
}

if __name__ == "__main__":
    parser = make_parser(__doc__, "a VOC directory")
    parser.add_argument("--rate", type=float, help="overrides the recipe's learning rate")
    arguments = parser.parse_args()
    overrides = (SMALL_OVERRIDES if arguments.small else {}) | (
        {"learning_rate": arguments.rate} if arguments.rate else {}
    )
    make_recipe = partial(recipes.tea_detector, arguments.root, **overrides)
    make_single_level = partial(make_recipe, pyramid=False, loss="softmax")
    variants = {
        "plain": partial(make_single_level, anchor_sizes=(128, 256, 512)),
        "+ small anchors": partial(make_single_level, anchor_sizes=(4, 8, 16, 32, 64, 128)),
        "+ pyramid": partial(make_recipe, loss="softmax"),
        "+ Rank & Sort": make_recipe,
    }
    run_recipe(arguments, make_recipe, variants, small_max_steps=200)
