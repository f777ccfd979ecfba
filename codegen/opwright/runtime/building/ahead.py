"""Compiles many kernels ahead of their first use."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from opwright.errors import BuildError
from opwright.jit import progress
from opwright.jit.cache import cached_library, find_cached
from opwright.jit.precompiled import compile_kernel, kernel_library
from opwright.jit.recipes import Recipe
from opwright.runtime.building import native
from opwright.runtime.building.recipes import kernel_recipe
from opwright.runtime.building.sources import KernelSource

# Reading the headers takes longer than compiling most formulas, above all for nvcc.
_MOST_FORMULAS_A_RUN = 12


def _compile_together(recipes: Sequence[Recipe]) -> None:
    """Each recipe's entry in the cache gets a library that holds them all."""
    unit = "together" + os.path.splitext(recipes[0].units[0])[1]
    files = {name: text for recipe in recipes for name, text in recipe.files.items()}
    files[unit] = "".join(f'#include "{recipe.units[0]}"\n' for recipe in recipes)
    title = f"{recipes[0].title} and {len(recipes) - 1} more"
    # After a failure each is compiled alone, and the message names the one at fault.
    with suppress(BuildError):
        with progress.showing(f"compiling {title}: they are not in the cache"):
            built = compile_kernel(replace(recipes[0], title=title, files=files, units=(unit,)))
        for recipe in recipes:
            cached_library(recipe, lambda _: built, is_built=True)


def compile_kernels(sources: Sequence[KernelSource], instruction_set: str = "") -> list[Recipe]:
    """Put the libraries in the cache without loading them, so they may be for another machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    jobs = int(os.environ.get("MAX_JOBS") or cores or 1)
    recipes = [kernel_recipe(source, instruction_set) for source in sources]
    formulas = [
        recipe
        for source, recipe in zip(sources, recipes, strict=True)
        if source.is_formula and not find_cached(recipe)
    ]
    runs = max(jobs, -(-len(formulas) // _MOST_FORMULAS_A_RUN))
    groups = [group for start in range(runs) if len(group := formulas[start::runs]) > 1]
    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(_compile_together, groups))
        list(pool.map(kernel_library, recipes))
    finally:
        pool.shutdown(cancel_futures=True)
    return recipes


def build_kernels(sources: Sequence[KernelSource]) -> None:
    compile_kernels(sources)
    for source in sources:
        native.load_kernels(source)
