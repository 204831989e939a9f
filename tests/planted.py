"""Made-up data whose truth is known."""

from types import SimpleNamespace

import numpy as np
import oracle
import torch
from PIL import Image
from scipy.ndimage import affine_transform, gaussian_filter
from scipy.optimize import linear_sum_assignment

import mlgen


def textures(rng, count, size, blur=1.0):
    """Smooth random images with zero mean and unit deviation."""
    images = gaussian_filter(rng.normal(size=(count, *size)), (0, blur, blur))
    images -= images.mean((1, 2), keepdims=True)
    return images / images.std((1, 2), keepdims=True)


def plant(seed, n_templates, size, patch_sizes, poses, count=240, noise=0.3, around=0.5, blur=1.0):
    """Patches of noise, each with one template pasted wholly inside at a random pose."""
    rng = np.random.default_rng(seed)
    templates = textures(rng, n_templates, size, blur)
    patches, truth = [], []
    for index in range(count):
        height, width = patch_sizes[rng.integers(len(patch_sizes))]
        scale, degrees = rng.choice(poses.scales), rng.choice(poses.rotations)
        pixels, support = oracle.warp(templates[index % n_templates][None], scale, degrees)
        bh, bw = support.shape
        top, left = (height - bh) // 2, (width - bw) // 2
        if poses.shifts:
            top, left = rng.integers(height - bh + 1), rng.integers(width - bw + 1)
        patch = around * rng.normal(size=(height, width))
        thing = pixels[0] + noise * rng.normal(size=support.shape)
        patch[top : top + bh, left : left + bw][support] = thing[support]
        patches.append(rng.uniform(10, 50) * patch + rng.uniform(0, 200))
        truth.append((index % n_templates, scale, degrees, top + (bh - 1) / 2, left + (bw - 1) / 2))
    template, scale, rotation, y, x = np.array(truth).T
    return SimpleNamespace(
        templates=templates,
        patches=patches,
        template=template.astype(int),
        scale=scale,
        rotation=rotation,
        y=y,
        x=x,
    )


def blobs(seed, count, side=24):
    """Smooth things that fade out before the rim of their disc."""
    radii = np.hypot(*np.mgrid[:side, :side] - (side - 1) / 2)
    return textures(np.random.default_rng(seed), count, (side, side), side / 12) * np.exp(
        -((radii / (0.36 * side)) ** 4)
    )


def posed(image, scale=1, degrees=0, x=0, y=0, mirrored=False):
    """Mirrored, scaled, turned counter-clockwise as displayed, and shifted, by cubic splines."""
    cos, sin, middle = (
        np.cos(np.radians(degrees)),
        np.sin(np.radians(degrees)),
        (len(image) - 1) / 2,
    )
    matrix = np.array([[cos, sin], [-sin, cos]]) / scale
    image = image[:, ::-1] if mirrored else image
    return affine_transform(
        image, matrix, middle - matrix @ [middle + y, middle + x], mode="nearest"
    )


def pile(seed, things, count, most_angle=180, noise=0.3, scales=(1, 1), mirror=False):
    """Images of the things at random poses, their classes, and (count, 5) poses for ``posed``."""
    rng = np.random.default_rng(seed)
    low, high = [scales[0], -most_angle, -1.2, -1.2, 0], [scales[1], most_angle, 1.2, 1.2, mirror]
    poses, labels = rng.uniform(low, high, (count, 5)), np.arange(count) % len(things)
    poses[:, 4] = poses[:, 4].round()
    images = np.stack([posed(things[k], *pose) for k, pose in zip(labels, poses, strict=True)])
    return (images + rng.normal(0, noise, images.shape)).astype(np.float32), labels, poses


def is_sorted(found, labels):
    """Whether the classes are the planted ones, under some numbering."""
    found = np.asarray(found).tolist()
    return len(set(zip(found, labels, strict=True))) == len(set(labels)) == len(set(found))


def pair_up(model, templates):
    """For each true template, its learned partner and their signed correlation."""
    learned = model.templates.detach().cpu().double().numpy()
    table = np.array(
        [[oracle.correlation(t.ravel(), m.ravel()) for m in learned] for t in templates]
    )
    true, partner = linear_sum_assignment(-table)
    return partner, table[true, partner]


def random_model(seed, size, poses=None, n_templates=3, channels=1, sigmas=None, **options):
    """A model with no two parameters alike, so that a mixed-up axis shows."""
    rng = np.random.default_rng(seed)
    model = mlgen.TemplateMixture(n_templates, size, poses, channels, **options)
    values = {
        "templates": textures(rng, n_templates * channels, size).reshape(model.templates.shape),
        "weights": rng.dirichlet(np.full(n_templates, 3)),
        "rates": rng.uniform(0.5, 12, n_templates),
        "sigmas": model.sigmas.numpy() if sigmas is None else rng.uniform(*sigmas, n_templates),
        "scale_priors": rng.dirichlet(np.full(len(model.poses.scales), 2), n_templates),
        "rotation_priors": rng.dirichlet(np.full(len(model.poses.rotations), 2), n_templates),
    }
    if model.poses.mirror:
        values["mirror_priors"] = rng.dirichlet([2, 2], n_templates)
    model.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    return model.project_()


def write_face_set(folder, faces, first_subject=0):
    """Enlarge 25x25 faces fourfold and list them, two to a subject, with their rough landmarks."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = [
        "image,subject,right_eye_x,right_eye_y,left_eye_x,left_eye_y,nose_x,nose_y,mouth_x,mouth_y"
    ]
    for index, face in enumerate(faces):
        Image.fromarray(face).resize((100, 100), Image.BICUBIC).save(folder / f"{index:02d}.png")
        lines.append(f"{index:02d}.png,{first_subject + index // 2},30.5,32,69.5,32,50,54,50,72.5")
    (folder / "landmarks.csv").write_text("\n".join(lines) + "\n")
    return folder
