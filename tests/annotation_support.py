"""Computes only the findings about annotations, which need no matching and are fast."""

from deltastats.api.measure import open_run
from deltastats.report.build import collect_data_findings

DETECTRON2, MMDET = "detectron2/faster-rcnn", "mmdet/faster-rcnn"


def get_annotation_findings(source, preset=DETECTRON2, loader=None, **options):
    """Return the findings by code. `loader` overrides keys of the recipe's loader."""
    overrides = {f"loader.{key}": value for key, value in (loader or {}).items()}
    run = open_run(source, preset=preset, overrides=overrides, **options)
    return {finding.code: finding for finding in collect_data_findings(run)}


def get_annotation_errors(*arguments, **options):
    return {
        c: f
        for c, f in get_annotation_findings(*arguments, **options).items()
        if f.severity == "error"
    }
