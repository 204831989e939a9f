"""The studies that show what a model has learned: sections 4.1, 4.2, 4.5, 4.6 and 4.7."""

from typing import Any

import torch

from mlgen.core.seeds import seeded
from mlgen.experiments.study import PAPER_BACKGROUNDS, Findings, Fitted, Study
from mlgen.reporting.galleries import Section, gallery, template_section
from mlgen.templates.models.mixture import TemplateMixture
from mlgen.templates.scoring.variance import FIELDS
from mlgen.templates.sphere import correlations

N_SAMPLES = 18
PAPER_NULL_WEIGHT = 0.78
# Templates go on merging long after the likelihood has all but stopped rising.
COLLAPSE_ITERATIONS = 300


class Eyes(Study):
    """Templates with their rates and weights, and what each background looks like."""

    def examine(self, fitted: Fitted) -> Findings:
        model = fitted.mixture
        title = f"Templates under the {fitted.background.name} background"
        sections = [self.examples(), template_section(model, title)]
        for name, background in fitted.backgrounds.items():
            sample = background.sample(16, (1, *model.size), seeded(fitted.options.seed))
            sections.append(Section(f"Background: {name}", sample.patches, columns=16))
        return Findings(figure=gallery(sections))


class Likelihoods(Study):
    """The run's data likelihood, beside the feature likelihood from the same start."""

    def examine(self, fitted: Fitted) -> Findings:
        iid = fitted.backgrounds["iid"]
        long_run: Any = {"schedule": "features", "tol": 0, "max_iter": COLLAPSE_ITERATIONS}
        features = fitted.refit(self.patches, iid, **long_run)
        sections, metrics, lines = [], {}, []
        for name, model in (("data", fitted.mixture), ("feature", features)):
            if alike := _pair_correlations(model):
                metrics[f"{name}_min_correlation"] = min(alike)
                metrics[f"{name}_max_correlation"] = max(alike)
                lines.append(
                    f"Under the {name} likelihood, pairs of templates correlate "
                    f"from {min(alike):.4f} to {max(alike):.4f}."
                )
            sections.append(template_section(model, f"{name.capitalize()} likelihood"))
        return Findings("\n".join(lines), metrics, gallery(sections))


def _pair_correlations(model: TemplateMixture) -> list[float]:
    templates = model.templates.detach()
    first, second = torch.triu_indices(len(templates), len(templates), 1)
    return correlations(templates, templates)[first, second].tolist()


class NaturalPatches(Study):
    """Templates of random patches, heaviest first, and the weight of the variance component."""

    def examine(self, fitted: Fitted) -> Findings:
        model = fitted.mixture
        null = dict(zip(FIELDS, [0.0] if model.null is None else model.null.tolist(), strict=False))
        weights, order = (model.weights * (1 - null["weight"])).sort(descending=True)
        captions = [f"weight {weight:.3f}" for weight in weights.tolist()]
        title = f"Templates; the variance component has {null['weight']:.2f} of the weight"
        return Findings(
            f"The null weight is {null['weight']:.2f}; the paper's is {PAPER_NULL_WEIGHT}.",
            {f"null_{key}": value for key, value in null.items()}
            | {"paper_null_weight": PAPER_NULL_WEIGHT},
            gallery([self.examples(48), Section(title, model.templates[order], captions)]),
        )


class Mouths(Study):
    """Samples from a model under each of the paper's backgrounds."""

    def examine(self, fitted: Fitted) -> Findings:
        sections, metrics = [self.examples(), template_section(fitted.mixture)], {}
        for name in PAPER_BACKGROUNDS:
            model = fitted.refit(self.patches, fitted.backgrounds[name])
            samples = model.sample(N_SAMPLES, fitted.options.seed)
            sections.append(Section(f"Samples under the {name} background", samples, columns=9))
            metrics[f"mean_rate_{name}"] = float(model.weights @ model.rates)
        return Findings(metrics=metrics, figure=gallery(sections))


class Principal(Study):
    """Principal templates, and samples from their copula."""

    def examine(self, fitted: Fitted) -> Findings:
        samples = fitted.model.sample(N_SAMPLES, fitted.options.seed)
        title = f"Samples under the {fitted.background.name} background"
        sections = [Section("Templates", fitted.model.pictures), Section(title, samples, columns=9)]
        return Findings(figure=gallery([self.examples(), *sections]))
