"""The default run: learn from bundled faces, then tell held-out faces from non-faces."""

import torch
from skimage import data

from mlgen.core.images.patches import Size, as_patches
from mlgen.core.images.resizing import resize
from mlgen.core.images.storage import as_tensor
from mlgen.experiments.study import Findings, Fitted, Study

N_TRAINING, N_FACES = 75, 100  # of the Labeled Faces in the Wild crops in scikit-image


class HeldOutFaces(Study):
    def __init__(self, size: Size | None) -> None:
        images = as_tensor(data.lfw_subset())[:, None]
        images = resize(images, size) if size else images
        training, self.faces, self.others = images.tensor_split([N_TRAINING, N_FACES])
        super().__init__(as_patches(training))

    @torch.no_grad()
    def examine(self, fitted: Fitted) -> Findings:
        faces, others = fitted.model(self.faces), fitted.model(self.others)
        auc = float((faces[:, None] - others).sign().double().mean() + 1) / 2
        summary = f"Held out, {len(faces)} faces against {len(others)} non-faces: AUC {auc:.3f}."
        metrics = {"held_out_auc": auc, "held_out_log_ratio": float(faces.mean())}
        return Findings(summary, metrics | {"non_face_log_ratio": float(others.mean())})
