"""The default run: learn from bundled faces, then tell held-out faces from non-faces."""

import torch

from mlgen.core.images.patches import Size, as_patches
from mlgen.data.lfw import load_lfw
from mlgen.experiments.study import Findings, Fitted, Study


class HeldOutFaces(Study):
    def __init__(self, size: Size | None) -> None:
        self.data = load_lfw(size)
        super().__init__(as_patches(self.data.training))

    @torch.no_grad()
    def examine(self, fitted: Fitted) -> Findings:
        from sklearn.metrics import roc_auc_score  # slow to import, and most runs need none of it

        faces, others = fitted.model(self.data.held_out), fitted.model(self.data.non_faces)
        is_face = [True] * len(faces) + [False] * len(others)
        auc = float(roc_auc_score(is_face, torch.cat([faces, others]).tolist()))
        return Findings(
            summary=f"Held out, {len(faces)} faces against {len(others)} non-faces: AUC {auc:.3f}.",
            metrics={
                "held_out_auc": auc,
                "held_out_log_ratio": float(faces.mean()),
                "non_face_log_ratio": float(others.mean()),
            },
        )
