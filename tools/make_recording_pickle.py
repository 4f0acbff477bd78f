"""Store a pickled Recording, with its statistics, as the installed deltastats writes them.

    python tools/make_recording_pickle.py tests/data/recordings/NAME.pkl.gz

Run it once with each release that changes the pickle, on NumPy 1.26 so that every supported NumPy
can open the file. The tests open all files in that directory.
"""

import gzip
import pickle
import sys
from pathlib import Path

import numpy as np

import deltastats


class TensorStub:
    """A stub with the torch.Tensor methods that Recording calls."""

    def __init__(self, values):
        self.values = values

    def detach(self):
        return self

    cpu = double = detach

    def numpy(self):
        return self.values


def make_recording():
    """Return a Recording with low-quality matches, a cap, appended GT and two invalid boxes."""
    rng = np.random.default_rng(0)
    stages = {
        "rpn": deltastats.Accumulator(source="anchors", cap=4, beta=0.125),
        "roi": deltastats.Accumulator((10, 10, 5, 5), (0, 0, 0.1, 0.1), loss="boxes"),
    }
    recording = deltastats.Recording(stages, origin="recording of FasterRCNN")
    for image_index in range(6):
        gt = rng.uniform(20, 60, (6, 2, 2)).cumsum(axis=1).reshape(-1, 4)
        boxes = gt + rng.normal(0, 4, gt.shape)
        boxes[0] = gt[0]
        if image_index == 0:
            boxes[1] += 500
            boxes[2, 2] = boxes[2, 0]
        recording.add_tensors("rpn", TensorStub(gt), TensorStub(boxes), 0.7)
        recording.add_tensors("roi", TensorStub(gt), TensorStub(boxes), 0)
    return recording


if __name__ == "__main__":
    recording = make_recording()
    stored = {
        "recording": recording,
        "empty": deltastats.Accumulator(weights=(8, 8, 4, 4)),
        "report": recording.report().to_dict(),
    }
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps(stored), mtime=0))
