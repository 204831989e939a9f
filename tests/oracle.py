"""The likelihood ratio by brute force, in float64 numpy. It shares no code with mlgen."""

import math

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.special import logsumexp


def warp(template, scale, degrees, snap=False, seen=1):
    """A (C, h, w) template scaled, then turned counter-clockwise, and cropped to its support.

    Only the central share ``seen`` of each side is kept. Returns the pixels and the support.
    """
    if snap and degrees % 180 == 90:
        template, degrees = np.rot90(template, int(degrees // 90), (1, 2)), 0
    _, h, w = template.shape
    reach = math.ceil(scale * (h + w))
    y, x = np.mgrid[-reach : h + reach, -reach : w + reach].astype(float)
    y, x = y - (h - 1) / 2, x - (w - 1) / 2
    # y points down, so a counter-clockwise turn takes (1, 0) to (cos, -sin).
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    u, v = (cos * x - sin * y) / scale, (sin * x + cos * y) / scale
    support = (abs(u) < seen * w / 2 - 1e-6) & (abs(v) < seen * h / 2 - 1e-6)
    source = [v + (h - 1) / 2, u + (w - 1) / 2]
    pixels = np.stack([map_coordinates(c, source, order=1, mode="nearest") for c in template])
    rows, columns = support.any(1), support.any(0)
    return pixels[:, rows][:, :, columns], support[rows][:, columns]


def correlation(a, b):
    if np.ptp(a) == 0 or np.ptp(b) == 0:
        return 0.0
    a, b = a - a.mean(), b - b.mean()
    return float(a @ b / math.sqrt((a @ a) * (b @ b)))


def corners(length, box, poses):
    places = range(-poses.overhang, length + poses.overhang - box + 1)
    return places if poses.shifts else [p for p in places if p == (length - box) // 2]


def terms(model, patch, flipped=False):
    """{(template, scale, rotation, y, x): log term} for one (H, W) or (C, H, W) patch.

    With a mirror, these are the terms of the templates as they are, or of the ``flipped`` ones.
    """
    patch = np.asarray(patch, dtype=float)
    patch = patch.reshape(-1, *patch.shape[-2:])
    _, height, width = patch.shape
    p = {name: value.cpu().double().numpy() for name, value in model.state_dict().items()}
    poses, result = model.poses, {}
    for m, template in enumerate(p["templates"]):
        template = template[..., ::-1] if flipped else template
        side = p["mirror_priors"][m, int(flipped)] if poses.mirror else 1
        rate, own, prior_in_reach = p["rates"][m], {}, 0.0
        for z, scale in enumerate(poses.scales):
            for a, degrees in enumerate(poses.rotations):
                common, snap = (
                    1 if poses.paper_scales else min(poses.scales) / scale,
                    poses.tidy and poses.shifts,
                )
                pixels, support = warp(template, scale, degrees, snap, max(common, 2 / 3))
                share = warp(template, scale, degrees, snap, common)[1].sum() / support.sum()
                bh, bw = support.shape
                places = [
                    (t, c) for t in corners(height, bh, poses) for c in corners(width, bw, poses)
                ]
                prior = p["scale_priors"][m, z] * p["rotation_priors"][m, a]
                prior_in_reach += prior * bool(places)
                for top, left in places:
                    i, j = np.nonzero(support)
                    on = (top + i >= 0) & (top + i < height) & (left + j >= 0) & (left + j < width)
                    i, j = i[on], j[on]
                    s = correlation(pixels[:, i, j].ravel(), patch[:, top + i, left + j].ravel())
                    variance = p["sigmas"][m] ** 2 * template[0].size / (share * len(i))
                    own[m, scale, degrees, top + (bh - 1) / 2, left + (bw - 1) / 2] = (
                        math.log(p["weights"][m] * side * prior / len(places))
                        + math.log(rate / (1 - math.exp(-2 * rate)))
                        - rate * (1 - s)
                        + math.log(2 * math.pi * variance) / 2
                        + (0 if model.one_sided and s < 0 else s * s / (2 * variance))
                    )
        result |= {key: value - math.log(prior_in_reach) for key, value in own.items()}
    return result


def log_ratios(model, patches):
    sides = (False, True)[: 1 + model.poses.mirror]
    return np.array(
        [logsumexp([t for s in sides for t in terms(model, p, s).values()]) for p in patches]
    )
