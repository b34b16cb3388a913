"""An obs column keeps its meaning across inputs, parts and mixed sets, or the user is told."""

import numpy as np
from builders import make_adata
from loader_cases import gathered
from mix_cases import converted

from shardify import wds_loader


def cells(prefix, **columns):
    """Eight cells, which repeat the given values."""
    adata = make_adata((4, 4), prefix=prefix, seed=ord(prefix))
    for name, values in columns.items():
        adata.obs[name] = np.resize(values, len(adata))
    return adata


def test_a_float32_equals_the_float64_with_the_same_text(tmp_path):
    inputs = [cells("a", dose=np.float32([0.1, 0.3])), cells("b", dose=[0.1, 0.3])]
    mix = [converted(adata, tmp_path / str(n)) for n, adata in enumerate(inputs)]
    together = converted(inputs, tmp_path / "together")
    for shards in (mix, together, converted(inputs[1], mix[0].path, append=True)):
        loader = wds_loader(shards, where="dose == 0.1", shuffle=False)
        assert gathered(loader).tolist() == list(range(0, 16, 2))
