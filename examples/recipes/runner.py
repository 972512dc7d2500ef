"""The recipe scripts' command-line arguments, one run, and a comparison over seeds."""

import argparse
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from lightning import seed_everything

import leafspot
from leafspot.recipes import Recipe

RecipeFactory = Callable[[], Recipe]


def make_parser(description: str, root_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("root", help=root_help)
    parser.add_argument("--small", action="store_true", help="scale down to minutes on two cores")
    parser.add_argument("--compare", action="store_true", help="rerun the paper's comparison")
    parser.add_argument(
        "--seeds", type=int, default=3, help="runs of each variant in the comparison"
    )
    parser.add_argument("--steps", type=int, help="of training, instead of the default")
    parser.add_argument("--output", type=Path, default=Path("recipe_output"))
    return parser


def evaluate_held_out_split(recipe: Recipe) -> leafspot.Report:
    if recipe.data.samples("test"):
        return recipe.evaluate()
    print("The dataset has no test split. These validation metrics are optimistic.")
    return recipe.evaluate("val")


def run_recipe(
    arguments: argparse.Namespace,
    make_published_recipe: RecipeFactory,
    variants: Mapping[str, RecipeFactory],
    small_max_steps: int | None = None,
    evaluate: Callable[[Recipe], leafspot.Report] = evaluate_held_out_split,
) -> None:
    """Train and report on the published method or, with --compare, on each of `variants`."""
    steps = arguments.steps or (small_max_steps if arguments.small else None)
    limit_arguments = {"max_steps": steps} if steps else {}
    if not arguments.compare:
        seed_everything(0, verbose=False)
        recipe = make_published_recipe()
        report = evaluate(recipe.fit(default_root_dir=arguments.output, **limit_arguments))
    else:
        reports = {name: [] for name in variants}
        for seed in range(arguments.seeds):
            for name, make_recipe in variants.items():
                seed_everything(seed, verbose=False)
                with tempfile.TemporaryDirectory() as directory:
                    recipe = make_recipe().fit(default_root_dir=directory, **limit_arguments)
                reports[name].append(report := evaluate(recipe))
                metric_name = report.scores.main[0]
                print(
                    f"{name}, seed {seed}: {metric_name} {report.metrics[metric_name]:.3f}",
                    flush=True,
                )
        report = leafspot.compare(reports)
    print(report)
    report.save(arguments.output)
