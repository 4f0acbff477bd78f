"""Time deltastats against other tools, and print Markdown tables.

    pip install -e '.[benchmarks]'
    python benchmarks/run.py instances_val2017.json [--torch-python PYTHON] [--only PART ...]

Allow 20 GB for the inputs in --data, and 11 GB of memory.
"""

import argparse
import compileall
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
import features
import ratios
from matrix import benchmark_matrix

import deltastats

PARTS = {
    "loaders": ratios.benchmark_loaders,
    "torchvision": ratios.benchmark_torchvision,
    "proposals": ratios.benchmark_proposals,
    "commands": ratios.benchmark_commands,
    "presets": ratios.benchmark_presets,
    "fix": ratios.benchmark_fix,
    "images": features.benchmark_image_checks,
    "readers": features.benchmark_readers,
    "features": features.benchmark_features,
    "overlaps": ratios.benchmark_overlaps,
    "scale-compute": partial(ratios.benchmark_scaling, command_count=1),
    "scale": ratios.benchmark_scaling,
    "matrix": benchmark_matrix,
}


@dataclass
class Inputs:
    val2017: Path
    directory: Path
    torch_python: str

    def prepare_annotations(self, name):
        return datasets.prepare_annotations(name, self.directory, self.val2017)

    def prepare_proposals(self, file_format, image_count):
        return datasets.prepare_proposals(file_format, self.directory, self.val2017, image_count)

    def prepare_csv(self, image_count):
        return datasets.prepare_csv(self.directory, self.val2017, image_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("val2017", type=Path, help="COCO's val2017 instances")
    parser.add_argument(
        "--torch-python", default=sys.executable, help="an interpreter with torchvision"
    )
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    options.data.mkdir(exist_ok=True)
    # Precompile the bytecode, as pip does for the baseline libraries.
    compileall.compile_dir(Path(deltastats.__file__).parent, quiet=1)
    for name in options.only:
        PARTS[name](Inputs(options.val2017, options.data, options.torch_python))


if __name__ == "__main__":
    main()
