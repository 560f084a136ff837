import numpy as np
import torch

import trainlab as tl

tl.recipe("mesh", {"data.frequencies": 16, "valid_subset": 2, "previews": 0}, steps=2, run_dir="runs/mesh").fit()
meshes = torch.from_numpy(np.load(tl.data_samples() / "mesh" / "body_poses.npz")["vertices_mm"][:2] / 1000).float()
