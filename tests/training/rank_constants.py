"""One rank of a test: checks that its groups wait as long as the run and that it holds half of each weight.

It saves a constant of its own in the trained ones.
"""

import sys
from pathlib import Path

from torch.distributed.tensor import DTensor

from tests import runs
from ultravox.engine.loading.sharding import build_mesh
from ultravox.runtime.ranks import TIMEOUT, join_ranks
from ultravox.training.checkpoints.weight_writing import write_weights
from ultravox.training.setup.assembly import assemble
from ultravox.training.setup.preparation import prepare

if __name__ == "__main__":
    settings, ranks = runs.settings(sys.argv[1:]), join_ranks("cpu")
    for shard_size in (1, 2):
        for group in build_mesh(ranks, shard_size).get_all_groups():
            assert group._get_backend(ranks.device).options._timeout == TIMEOUT
    root, _ = assemble(settings, prepare(settings, ranks).setup, ranks.device, build_mesh(ranks, None))
    for weight in root.parameters():
        assert isinstance(weight, DTensor)
        assert abs(len(weight.to_local()) - len(weight) / 2) <= 0.5
        weight.detach().to_local().fill_(ranks.rank + 1)
    write_weights(root.model.state_dict(), Path(settings.output_dir, "model.safetensors") if ranks.is_first else None)
    ranks.wait()
