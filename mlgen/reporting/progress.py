"""A progress bar over EM's iterations."""

from collections.abc import Iterator

from tqdm import tqdm

from mlgen.templates.fitting.em import EM, Iteration


def with_progress_bar(em: EM) -> Iterator[Iteration]:
    """One bar, which starts again at each stage. It is drawn only on a terminal."""
    with tqdm(total=em.options.max_iter, desc="starting", leave=False, disable=None) as bar:
        for iteration in em:
            result = iteration.result
            restart = f"restart {result.restart}, " if em.options.n_init > 1 else ""
            bar.set_description(restart + result.stage, refresh=False)
            bar.set_postfix(log_ratio=f"{result.log_ratios[-1]:.3f}", refresh=False)
            bar.update(len(result.log_ratios) - bar.n)
            yield iteration
            if iteration.ends_stage:
                bar.reset()
