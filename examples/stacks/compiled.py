"""torch.compile of the whole model, or of each block if `blocks` comes after the folder."""

import sys

import common
from torch._dynamo.utils import counters

model = common.blocks(8)
for part in model if "blocks" in sys.argv else [model]:
    part.compile(fullgraph=True)
common.train(model)
common.save((model.state_dict(), counters["stats"]["unique_graphs"]))
